"""A tiny pipeline for the tests of the pages, and the gestures that they share."""

import time

MARKUP = "<img src=/lure onerror=document.title='run'>{{7*7}}`${1}`"
WARD = {
    "pipeline.yaml": "format: 1\nname: ward\nsteps:\n  # Beds come first.\n  - {name: beds, sql: beds.sql}\n",
    "suture.local.yaml": "source: extract\ntarget: ward.duckdb\n",
    "extract/beds.csv": f"bed,note\n1,{MARKUP}\n2,by the window\n",
    "beds.sql": "CREATE TABLE target.beds AS\nSELECT bed, note\nFROM source.beds;\n",
}
WAITING = {
    "pipeline.yaml": WARD["pipeline.yaml"] + "  - {name: wait, python: wait.py, outputs: {rows: target.waited}}\n",
    "wait.py": """import pathlib, time

def run():
    while not pathlib.Path(__file__).with_name("gate").exists():
        time.sleep(0.05)
    return {"rows": [{"n": 1}]}
""",
}


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def type_over(page, text):
    page.locator(".cm-content").click()
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text)


def status_of(page, step=None):
    return page.locator(f"[data-step='{step}'] .tag" if step else ".run-status .tag").last


def wait_for_text(file, text):
    deadline = time.monotonic() + 60
    while text not in file.read_text("utf-8"):
        assert time.monotonic() < deadline, file.read_text("utf-8")
        time.sleep(0.05)
