"""Other learners for tables, with their default settings and the rows and columns of a dataset.

Each function fits all rows but the test rows, under the dataset's monotone constraints, and returns
the test predictions: values, or class probabilities. Its package is imported on the first call.
"""

import numpy as np

_DIRECTION_SIGNS = {"increasing": 1, "decreasing": -1, None: 0}


def build_tree_inputs(dataset):
    """Return (rows, features), the indices of the categorical features, and each one's direction.

    A text column is one feature of codes. Empty cells are NaN.
    """
    features, categorical_indices, directions = [], [], []
    for column in dataset.interface.get_columns():
        input_count = column.value_count + len(column.date_parts)
        values = dataset.raw.inputs[:, column.first_input : column.first_input + input_count]
        if column.categories:
            categorical_indices.append(len(features))
            values = values @ np.arange(column.value_count)[:, None]
        features.extend(values.T)
        sign = _DIRECTION_SIGNS[(dataset.interface.monotone or {}).get(column.name)]
        directions += [sign] + [0] * (values.shape[1] - 1)
    return np.column_stack(features), categorical_indices, directions


def fit_and_predict(model, inputs, dataset, **fit_options):
    """Fit the scikit-learn `model` on all rows but the test rows, and predict those."""
    raw, test_rows = dataset.raw, dataset.rows["test"]
    rows = np.sort(np.concatenate([dataset.rows[name] for name in dataset.rows if name != "test"]))
    model.fit(inputs[rows], raw.targets[rows].ravel(), **fit_options)
    return (model.predict_proba if raw.has_labels else model.predict)(inputs[test_rows])


def predict_with_lightgbm(dataset, seed, thread_count):
    """Return LightGBM's test predictions."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    inputs, categorical_indices, directions = build_tree_inputs(dataset)
    model = (LGBMClassifier if dataset.raw.has_labels else LGBMRegressor)(
        monotone_constraints=directions if any(directions) else None,
        random_state=seed,
        n_jobs=thread_count,
        verbose=-1,
    )
    return fit_and_predict(model, inputs, dataset, categorical_feature=categorical_indices)


def predict_with_catboost(dataset, seed, thread_count):
    """Return CatBoost's test predictions."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    inputs, categorical_indices, directions = build_tree_inputs(dataset)
    if categorical_indices:
        codes, inputs = inputs[:, categorical_indices].astype(str), inputs.astype(object)
        inputs[:, categorical_indices] = codes
    model = (CatBoostClassifier if dataset.raw.has_labels else CatBoostRegressor)(
        monotone_constraints=directions if any(directions) else None,
        cat_features=categorical_indices,
        random_seed=seed,
        thread_count=thread_count,
        verbose=False,
        allow_writing_files=False,
    )
    return fit_and_predict(model, inputs, dataset)


PEERS = {"catboost": predict_with_catboost, "lightgbm": predict_with_lightgbm}
