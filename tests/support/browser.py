"""A real JupyterLab on the loopback interface, in a headless Chromium that reaches nothing else."""

import base64
import io
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT
from tests.support.clusters import started, until

PATIENCE = 300
"""Seconds for any one thing to happen, on a machine that is busy with other tests."""

WIDTH = 800
"""Of every view's canvas."""

_QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
_NOTEBOOK = "jupyterapp.shell.currentWidget"
_EXECUTE = f"""async ([code, expression]) => {{
  const request = {{code, user_expressions: {{value: expression}}, stop_on_error: false}};
  const kernel = {_NOTEBOOK}.sessionContext.session.kernel;
  return (await kernel.requestExecute(request).done).content;
}}"""


class Lab:
    def __init__(self, page, outside, errors):
        self.page, self.outside, self.errors = page, outside, errors
        self.view = page.locator(".gpuarrays-view")
        self.canvas = self.view.locator("canvas")

    def run(self, code="", value="None"):
        """As another cell would. Returns the value of an expression, which has to suit JSON."""
        expression = f"__import__('json').dumps({value}).encode().hex()"
        reply = self.page.evaluate(_EXECUTE, [textwrap.dedent(code), expression])
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return json.loads(bytes.fromhex(result["data"]["text/plain"].strip("'")))

    def show(self, code):
        """Close the last view, and run a cell that makes another, called `view`."""
        self.page.mouse.move(0, 0)
        self.run("globals().get('view') and view.close()")
        self.view.wait_for(state="detached")
        self.run(code)
        self.display()

    def display(self):
        self.command("notebook:run-cell")
        self.view.wait_for()

    def command(self, name):
        self.page.evaluate(f"""async () => {{
          {_NOTEBOOK}.content.activeCellIndex = 0;
          await jupyterapp.commands.execute("{name}");
        }}""")

    def settle(self):
        self.page.locator(".gpuarrays-view[aria-busy=false]").wait_for()

    def pixels(self):
        """The canvas, as RGBA."""
        url = self.canvas.evaluate("canvas => canvas.toDataURL()")
        return np.array(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).convert("RGBA"))

    def until(self, condition):
        return until(condition, PATIENCE)

    def expect(self, wanted, tolerance=0):
        """Wait until the canvas holds these colours."""

        def error():
            found = self.pixels()[..., :3].astype(int)
            return np.abs(found - wanted).max() if found.shape == wanted.shape else np.inf

        try:
            self.until(lambda: error() <= tolerance)
        except AssertionError:
            pytest.fail(f"the canvas is off by {error()}: {self.view.inner_text()} {self.errors}")

    def point(self, x, y):
        box = self.canvas.bounding_box()
        self.page.mouse.move(box["x"] + x, box["y"] + y)

    def say(self, name):
        return self.view.locator(f".gpuarrays-{name}").inner_text()

    def text(self, name, wanted):
        """Wait until a part of the view says something."""
        self.view.locator(f".gpuarrays-{name}", has_text=wanted).wait_for()


@contextmanager
def _server(folder):
    for name, values in _SETTINGS.items():
        path = folder / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    places = {f"JUPYTER_{name.upper()}_DIR": name for name in ("config", "data", "runtime")}
    env = {name: str(folder / place) for name, place in {**places, "IPYTHONDIR": "ipython"}.items()}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--port=0", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.news_url=None", "--ServerApp.jpserver_extensions=jupyter_lsp=False"]

    def address():
        assert process.poll() is None, (folder / "log").read_text()
        written = (path.read_text() for path in folder.glob("runtime/jpserver-*.json"))
        return next((json.loads(text)["url"] for text in written if text.endswith("}")), None)

    with (
        (folder / "log").open("w") as log,
        started(command, cwd=folder, env=os.environ | env, stdout=log, stderr=log) as process,
    ):
        try:
            yield until(address, PATIENCE), token
        finally:
            process.terminate()  # It then ends its kernel, which is in another session.
            try:
                process.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def lab(folder):
    playwright = pytest.importorskip("playwright.sync_api")
    nbformat, *_ = map(pytest.importorskip, ("nbformat", "jupyterlab", "anywidget"))
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("view")], metadata=kernel)
    nbformat.write(notebook, folder / "view.ipynb")
    with _server(folder) as (url, token), playwright.sync_playwright() as driver:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = driver.chromium.launch(
            executable_path=chromium, args=[*_QUIET.split(), rules], timeout=1000 * PATIENCE
        )
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(1000 * PATIENCE)
        outside, errors = [], []
        elsewhere = re.compile(f"^(?!(http|ws){re.escape(url.removeprefix('http'))}|blob:|data:)")

        def block(route):
            outside.append(route.request.url)
            route.abort()

        page.route(elsewhere, block)
        page.on("websocket", lambda s: elsewhere.match(s.url) and outside.append(s.url))
        # The widget's module is loaded from a blob, which tells its errors from JupyterLab's own.
        page.on("pageerror", lambda e: "blob:" in (e.stack or "") and errors.append(e.stack))
        page.goto(f"{url}doc/tree/view.ipynb?token={token}")
        session = f"window.{_NOTEBOOK.replace('.', '?.')}?.sessionContext?.session"
        page.wait_for_function(f"{session}?.kernel?.connectionStatus === 'connected'")
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        page.evaluate("jupyterapp.shell.collapseLeft()")
        page.add_style_tag(content=f".gpuarrays-view {{ width: {WIDTH + 2}px !important }}")
        yield Lab(page, outside, errors)
        browser.close()
