"""The HTML report, in a real browser."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import Select
from support import SMALL, command, write_params

from flows.evaluate import evaluate
from flows.league import league
from flows.train import train
from mage_pipeline.storage.files import read_json
from mage_pipeline.tables import ADVANTAGES, EPISODES, FAILURES, STEPS, DroppedTrial

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("connected")]
MARKUP = "</script><img src=x onerror=\"document.title='run'\"><b>&amp; {{ 7 }} $\\frac$ <!--"
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in QUIET.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.set_network_conditions(offline=True, latency=0, throughput=0)
        yield opened


def show(browser, *arguments):
    file = Path(command("report", "--to", "alone/page.html", *arguments).strip())
    browser.get(file.absolute().as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return [...document.images].every((image) => image.naturalWidth > 0)")


def texts(browser, selector):
    return [element.get_property("textContent") for element in browser.find_elements("css selector", selector)]


def choose(browser, **values):
    for name, value in values.items():
        Select(browser.find_element("id", name)).select_by_value(value)


def test_a_runs_page_shows_its_results_and_its_trials_word_for_word(browser, tiny_run):
    show(browser, "--out", tiny_run)
    assert texts(browser, "nav a") == ["Adaptation", "Opponents", "Play", "Learning", "Trials", "Settings"]
    assert len(texts(browser, "img")) == 4
    assert "all, memory swapped" in texts(browser, "#adaptation th")
    assert texts(browser, "main > :first-child strong")[0].startswith("It learns: over training")
    assert texts(browser, "#adaptation th, .heat th").count("rock_85") == 1
    results = [row for row in read_json(tiny_run / "evaluation/summary.json")["results"] if row["opponent"] != "all"]
    assert list(map(float, texts(browser, ".heat td:nth-child(-n+4)"))) == [round(row["reward"], 2) for row in results]

    last = sorted(round(row["reward"], 2) for row in results if (row["split"], row["episode"]) == ("heldout", 2))
    table = browser.find_elements("css selector", ".sortable")[1]
    for expected in (last, last[::-1]):
        table.find_element("xpath", ".//button[.='episode 3']").click()
        assert list(map(float, texts(table, "td:nth-child(4)"))) == expected

    choose(browser, list="worst")
    worst = min(row.reward for row in EPISODES.read(tiny_run / "evaluation/trials" / EPISODES.file) if row.episode == 2)
    assert texts(browser, "#steps h3")[-1] == f"Episode 3: reward {worst:+.2f}"

    choose(browser, list="first", source="iteration 24", opponent="paper_85")
    Select(browser.find_element("id", "trial")).select_by_index(3)
    trial = int(browser.find_element("id", "trial").get_property("value"))
    steps = [
        step for step in ADVANTAGES.read(tiny_run / "train/rollouts/000024" / ADVANTAGES.file) if step.trial == trial
    ]
    assert {step.opponent for step in steps} == {"paper_85"}
    assert texts(browser, ".prompt") == [step.prompt for step in steps]
    assert texts(browser, ".reply") == [step.reply for step in steps]
    for facts, step in zip(texts(browser, ".step .note"), steps, strict=True):
        assert f"training reward {step.reward:+.2f}" in facts
        assert float(facts.rpartition("advantage ")[2]) == pytest.approx(step.advantage, abs=0.0051)

    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_what_models_and_users_wrote_stays_text(browser):
    pools = {"train": [{"name": MARKUP, "kind": "aggressive"}, {"name": "caller"}], "heldout": []}
    write_params(
        SMALL,
        env={"name": "kuhn_poker"},
        trial={"redeal": False, "stop_on_success": True},
        population=pools,
        train={"iterations": 1},
        evaluate={"trials": 16},
        league={"trials": 8},
    )
    for flow in (train, evaluate, league):
        flow()
    file = Path("outputs/evaluation/trials", STEPS.file)
    STEPS.write(file, [replace(step, reply=MARKUP, prompt=MARKUP) for step in STEPS.read(file)])
    reply = {"episode": 0, "phase": "play", "reply": MARKUP, "status": "ok", "answer": "bet"}
    said = [reply | {"turn": turn, "prompt": f"🎲{MARKUP}{turn}"} for turn in (0, 1)]
    FAILURES.write(file.with_name(FAILURES.file), [DroppedTrial(99, MARKUP, 0, None, MARKUP, 0, said)])
    show(browser)
    choose(browser, list="failed")
    assert texts(browser, ".prompt, pre.warning") == [f"🎲{MARKUP}0", f"🎲{MARKUP}1", MARKUP]
    choose(browser, list="first")
    assert texts(browser, "#opponent option") == ["any opponent", MARKUP, "caller"]
    lost = next(n for n, text in enumerate(texts(browser, "#trial option")) if ": -" in text)
    Select(browser.find_element("id", "trial")).select_by_index(lost)
    assert {*texts(browser, ".prompt, .play .reply")} == {*texts(browser, ".reflect .reply")} == {MARKUP}
    assert MARKUP in texts(browser, "#league .heat th")
    assert "Pass@3" in texts(browser, "#adaptation th")
    assert (browser.title, texts(browser, "b"), len(texts(browser, "img"))) == ("MAGE report", [], 4)


def test_a_league_alone_has_a_page(browser):
    write_params(league={"trials": 8, "players": ["rock_100", "paper_100"]})
    assert "nothing to report" in command("report", status=2)
    league()
    show(browser)
    assert texts(browser, "nav a") == ["League"]
    names = texts(browser, ".heat thead th")[1:]
    assert texts(browser, ".heat td")[3 * names.index("paper_100") + names.index("rock_100")] == "+1.00"


def test_the_same_run_gives_the_same_bytes_and_a_folder_is_never_overwritten(tiny_run):
    for name in ("first.html", "second.html"):
        command("report", "--out", tiny_run, "--to", name)
    assert Path("first.html").read_bytes() == Path("second.html").read_bytes()
    Path("folder").mkdir()
    assert "it is a folder" in command("report", "--out", tiny_run, "--to", "folder", status=2)


def test_the_page_lists_the_commonest_notes(browser):
    write_params(rollout={"note_form": {"Throw": ["<b>rock</b>", "paper"]}}, train={"iterations": 1})
    train()
    evaluate()
    show(browser)
    assert "Notes" in texts(browser, "nav a")
    assert {"Throw: <b>rock</b>.", "Throw: paper."} & {*texts(browser, "#notes th")}
    commonest = read_json(Path("outputs/evaluation/summary.json"))["notes"]["train"]["commonest"][0]
    assert texts(browser, "#notes td")[0] == f"{commonest['share']:.0%}"
