"""Checks the pages of `dsn ui` in Chromium, in a window of 1280 × 800."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from dsn_cli.cli.main import main
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from tests.support.runs import QUICK_OVERRIDES

USER_TEXT = "a|b `c` <i>d</i> *e* [f](g)"
TIMEOUT_MILLISECONDS = 120_000


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        yield page
        browser.close()


def write_sweep(finished_run):
    """Write and sync a sweep with copies of `finished_run`, of which job 1 has failed."""
    sweep = SweepDirectory(Path("sweep"))
    jobs = {str(index): {"reg.lambda": 10.0**-index, "data.keep": USER_TEXT} for index in range(2)}
    sweep.initialize_record({"name": "grid", "experiment": "dsn", "jobs": jobs})
    for name in jobs:
        shutil.copytree(finished_run.path, sweep.path / name)
    sweep.get_job("1").write_summary("failed", {}, error=USER_TEXT)
    (sweep.path / "report").mkdir()
    sweep.write_summary("failed", {})
    assert main(["sync", "sweep"]) == 0


def expect_columns(page, *metrics):
    """Wait until the table has the columns of `metrics` entirely in view."""
    for metric in metrics:
        expect(page.locator(f'.ag-header-cell[col-id="metrics.`{metric}`"]')).to_be_in_viewport(
            ratio=1
        )


@pytest.mark.slow
def test_table_survives_navigation_and_pages_show_outcomes(
    page, working_directory, train_run, start_dsn
):
    write_sweep(train_run(*QUICK_OVERRIDES))
    ui_process = start_dsn("ui")
    regression_run = train_run("data=diabetes", "model.hidden=[3]", "train.epochs=1")
    link = next(line for line in ui_process.stdout if "http://" in line).split()[-1]
    page.goto(link)
    columns = ("accuracy/val", "knots/mean", "lipschitz/upper")
    expect_columns(page, *columns)

    page.get_by_role("link", name="1: ").click()
    expect(page.locator("p", has_text="Failed:")).to_contain_text(f"Failed: {USER_TEXT}")
    table_link = page.get_by_role("link", name="Table of runs").get_attribute("href")
    page.go_back()
    expect_columns(page, *columns)

    page.get_by_role("link", name="sweep: ").click()
    headline = page.locator("p", has_text="Best on validation data:")
    expect(headline).to_contain_text(f"reg.lambda=1 data.keep={USER_TEXT}")
    expect(headline).to_contain_text(f"1 of 2 jobs failed: job 1: {USER_TEXT}")
    expect(headline).to_be_in_viewport(ratio=1)
    expect(page.locator("tbody tr").first.locator("td")).to_have_count(7)
    expect(page.locator("tbody td").nth(1)).to_contain_text(USER_TEXT)
    page.get_by_test_id("experiment-runs-link").click()  # the breadcrumb
    expect_columns(page, *columns)

    run = RunDirectory(Path(shutil.move(regression_run.path, "later")))
    assert main(["sync", str(run.path)]) == 0
    page.reload()
    expect_columns(page, *columns, "error/rmse_val")

    # Another MLflow server has the unmodified index page, and the run's link supplies the columns.
    index_url = link.partition("#")[0]
    index_page = page.request.get(index_url + "static-files/index.html").text()
    page.route(index_url, lambda route: route.fulfill(body=index_page, content_type="text/html"))
    page.goto(index_url + "health")
    page.evaluate("localStorage.clear()")
    page.goto(index_url + table_link)
    expect_columns(page, "accuracy/val")
