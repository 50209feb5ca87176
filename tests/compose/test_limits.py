"""Rejection of settings that are too large, too deeply nested or without effect."""

from pathlib import Path

import pytest

from dsn_cli import trust
from dsn_cli.errors import DsnError
from dsn_cli.sweeps.plan import make_plan

CUSTOM_MODEL_OVERRIDES = ["model=custom", "model._target_=mine.build"]
NESTED_LIST = "[" * 3000 + "]" * 3000
INVALID_FILES = {
    "nested_list": (f"model: {{hidden: {NESTED_LIST}}}", "16 nested levels"),
    "nested_mapping": ("".join(" " * level + "a:\n" for level in range(1000)), "16 nested levels"),
    "alias_expansion": (
        "a0: &a0 [x]\n"
        + "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 10}]\n" for level in range(10)),
        "50,000 values",
    ),
    "alias_chain": (
        "a0: &a0 [x]\n"
        + "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(200)),
        "16 nested levels",
    ),
    "recursive_alias": ("a: &a [*a]", "16 nested levels"),
    "nested_interpolation": (f"seed: '{'${' * 3000}a{'}' * 3000}'", "16 nested levels"),
    "large": ("#" * 2**21, "1,048,576 bytes"),
    "rules": ("data: {rules: 2}", "data.rules selects the behavior of an earlier release"),
    "fill_batches": ("train: {fill_batches: false}", "train.fill_batches selects.*Delete it"),
    "scalar_section": ("train: 3", "train is a section"),
    "weight": ("data: {weight: w}", "digits reads no data.weight"),
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=resnet", "model.depth=6000002"], "2000"),
        (["model=cnn", "model.convs_per_stage=10000000"], "limit of 2,000"),
        ([f"model.hidden={[1] * 2001}"], "at most 2000"),
        (["data=wave", "data.points=100000000000"], "100000000"),
        (["data=images", "data.image_size=1000000"], "8192"),
        (["data.crop=1000000"], "256"),
        (["data.folds=100000000000"], "1000000"),
        ([f"train.epochs={10**400}"], "1000000000"),
        ([f"train.batch_size={10**30}"], "less than"),
        (["threads=1000000"], "1024"),
        (["knots.rounds=100000000000"], "1000000"),
        (["seed=" + "9" * 5000], "Cannot read"),
        ([f"model.hidden={NESTED_LIST}"], "16 nested levels"),
        (["+model" + ".a" * 3000 + "=1"], "16 nested levels"),
        (["seed=" + "1," * 70000], "131,072 characters"),
        (["reg.mu=" + ",".join(["logspace(1,9,9999)"] * 1000)], "131,072 characters"),
        (["seed=shuffle(range(1000000000000))"], "10,000 values"),
        (["seed=range(5000)", "reg.mu=range(5000)"], "10,000 jobs"),
        (["data.rules=2"], "Unknown key data.rules"),
        (["+train.fill_batches=false"], "Unknown key train.fill_batches"),
        ([*CUSTOM_MODEL_OVERRIDES, "activation.max_knots=3"], "no effect with model=custom"),
        (["experiment=denoiser", "train.loss=poisson"], "fixed loss"),
        (["model.name=transformer"], "Unknown model 'transformer'"),
        (["model=cnn", "model.batch_norm=[1]", "lipschitz.max=1"], "model.batch_norm"),
        (["activation.negative_slope=0.1"], "does not apply to activation=spline"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_override_is_rejected_with_short_message(arguments, message):
    with pytest.raises(DsnError, match=message) as error:
        make_plan(arguments, True)
    assert len(str(error.value)) < 300


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_as_path_and_as_option(name, tmp_path):
    text, message = INVALID_FILES[name]
    (path := tmp_path / "experiment" / "mine.yaml").parent.mkdir()
    path.write_text(text)
    for choice in (path, "mine"):
        with pytest.raises(DsnError, match=message):
            make_plan([f"experiment={choice}"], False, [str(tmp_path)])


def test_aliases_within_limits_are_accepted(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("model: {hidden: &w [4], name: cnn, channels: *w}")
    assert make_plan([f"experiment={path}"], False).jobs[0].config.model.channels == [4]


@pytest.mark.parametrize(
    ("arguments", "job_count"),
    [
        (["activation=relu,spline", "activation.max_knots=3"], 2),
        (["activation=relu", "activation.max_knots=3", "knots.rounds=0"], 1),
        (["lipschitz.max=null,1", "lipschitz.norm=l1"], 2),
        (["lipschitz.max=null,1", "lipschitz.norm=l1", "search.trials=2"], 2),
        (["experiment=mnist_certified", "activation=groupsort", "lipschitz.max=null"], 1),
    ],
)
def test_shared_keys_are_accepted_for_baselines(arguments, job_count):
    assert len(make_plan(arguments, True).jobs) == job_count


def test_custom_model_rejects_activation_keys_from_file(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("activation: {max_knots: 3}")
    with pytest.raises(DsnError, match="max_knots has no effect"):
        make_plan([f"experiment={path}", *CUSTOM_MODEL_OVERRIDES], False)


def test_constraint_preserves_custom_model_arguments():
    (job,) = make_plan(
        [*CUSTOM_MODEL_OVERRIDES, "+model.batch_norm=true", "lipschitz.max=1"], False
    ).jobs
    call = job.config.as_dict()["model"]
    assert call["batch_norm"] is True
    assert trust.get_trusted_directory(call) == str(Path.cwd())
