"""Takes the README's picture of the dashboard. Run it under scripts/offline."""

import shutil
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

serve = [sys.executable, "-m", "tidegate", "dashboard", "--port", "0"]
with (
    subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server,
    subprocess.Popen([sys.executable, "examples/watching.py"]),
    sync_playwright() as playwright,
):
    try:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1180, "height": 1500})
        page.goto(server.stdout.readline().split()[1])
        expect(page.locator("#events")).to_contain_text("max_memory", timeout=90_000)
        expect(page.locator("#training")).to_contain_text("running: round 6", timeout=90_000)
        page.screenshot(path="docs/dashboard.png")
    finally:
        server.terminate()
