"""Reviews labels in Chromium, and follows the guide in docs/deployment.md."""

import csv
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import COMMAND
from PIL import Image
from playwright.sync_api import expect, sync_playwright

GUIDE = Path(__file__).parents[3] / "docs/deployment.md"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
# Markup, a formula, CSV syntax and a name that an object would inherit in JavaScript.
CLASSES = ['<img src=x onerror="document.title=1">', "=1+1", 'a, "b"', "__proto__"]
RECIPE = """
head = [{ type = "global-average-pool" }]
solver = { type = "least-squares" }
[[units]]
layers = [{ type = "conv", size = 1, channels = 8 }, { type = "relu" }]
"""
WRONG_NAMES = ["<script>.png", "é, '0'.png", "third.png", "fourth.png", "fifth.png"]


def write_photos(root, classes):
    """Writes noise in one tint for each class. `WRONG_NAMES` have the second class's tint."""
    rng = np.random.default_rng(0)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        tints = {f"{index}.png": label for index in range(25)}
        for file_name, tint in (
            tints | dict.fromkeys(WRONG_NAMES if label == 0 else [], 1)
        ).items():
            pixels = rng.integers(0, 120, (16, 16, 3)) + 120 * np.eye(4)[tint, :3]
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / file_name)


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the path")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page = browser.new_context(offline=True).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def save_corrections(page, path):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").click()
    download.value.save_as(path)


def read_labels(run):
    with open(f"{run}/split.csv", newline="", encoding="utf-8") as file:
        return {row["path"]: row["label"] for row in csv.DictReader(file)}


def test_decisions_survive_a_reload_and_retrain_the_model(run_command, tmp_path, page):
    write_photos(tmp_path / "photos", CLASSES)
    shutil.copy(f"photos/{CLASSES[2]}/0.png", f"photos/{CLASSES[3]}/copy.png")
    Path("recipe.toml").write_text(RECIPE)
    train = ["train", "photos", "--recipe", "recipe.toml", "--folds", 4]
    run_command(*train, "-o", "first")
    page.goto((tmp_path / "first/report.html").as_uri())
    page.get_by_role("link", name="Review the labels").click()
    cards = page.locator(".card")
    expect(cards).to_have_count(7)
    paths = cards.locator("small").all_text_contents()
    assert sorted(paths[:5]) == sorted(f"{CLASSES[0]}/{name}" for name in WRONG_NAMES)

    for key in ["r", "k", "u", "x", "k"]:
        page.keyboard.press(key)
    cards.nth(3).locator("select").focus()
    cards.nth(3).locator("select").select_option(label=CLASSES[2])
    cards.filter(has_text="copy.png").get_by_role("button", name="Exclude").click()
    page.reload()
    expect(page.get_by_role("status")).to_have_text("5 of 7 decided")
    assert page.title() == "Labels of photos · flcnn"
    save_corrections(page, "corrections.csv")

    run_command(*train, "-o", "second", "--corrections", "corrections.csv")
    expected = read_labels("first") | {paths[0]: "'=1+1", paths[3]: CLASSES[2]}
    del expected[paths[1]], expected[f"{CLASSES[3]}/copy.png"]
    assert read_labels("second") == expected

    # The second page shows only the undecided image, and its file includes the earlier decisions.
    page.goto((tmp_path / "second/review.html").as_uri())
    expect(cards.locator("small")).to_have_text([paths[4]])
    cards.get_by_role("button", name="Relabel").click()
    save_corrections(page, "corrections.csv")
    run_command(*train, "-o", "third", "--corrections", "corrections.csv")
    assert read_labels("third") == expected | {paths[4]: "'=1+1"}


def test_every_command_of_the_guide_runs_as_written(tmp_path, page):
    write_photos(tmp_path / "photos", ["a", "b", "c"])
    shutil.copytree("photos/b", "new")
    Path("more-photos/c").mkdir(parents=True)
    Image.open("photos/c/0.png").point(lambda value: value + 1).save("more-photos/c/0.png")
    guide = GUIDE.read_text("utf-8").split("\n## ONNX")[0]
    commands = re.findall(r"^flcnn (.+)$", guide, re.MULTILINE)
    assert len(commands) >= 6
    for command in commands:
        if "--corrections" in command and not Path("corrections.csv").exists():
            page.goto((tmp_path / "run/review.html").as_uri())
            page.keyboard.press("r")
            save_corrections(page, "corrections.csv")
        arguments = shlex.split(command, comments=True)
        process = subprocess.run([COMMAND, *arguments], capture_output=True, text=True)
        assert process.returncode == 0, f"{command}: {process.stderr}"
