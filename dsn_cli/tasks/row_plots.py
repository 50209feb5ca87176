"""The plots of a `RowTask`: the fit in one or two dimensions, and the effects of the columns."""

from pathlib import Path

from matplotlib.figure import Figure

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset
from dsn_cli.tasks.column_effects import rank_columns, write_ranking
from dsn_cli.tasks.column_plot import create_column_figure
from dsn_cli.tasks.fit_plot import create_fit_figure
from dsn_cli.tasks.row_task import RowTask


def create_figures(
    task: RowTask, dataset: Dataset, config: Config, directory: Path
) -> dict[str, Figure]:
    """Return the figures by file stem. The column ranking is written to `directory`."""
    figures, interface = {}, dataset.interface
    if interface.input_shape in ((1,), (2,)):
        figures["fit"] = create_fit_figure(task, dataset, config.data.name)
    is_table = len(interface.input_shape) == 1 and interface.encoding
    if is_table or config.model.has_input_splines:
        inputs = dataset.splits["train"].inputs
        write_ranking(directory / "columns.csv", ranking := rank_columns(task, inputs))
        figures["columns"] = create_column_figure(task, ranking, inputs)
    return figures
