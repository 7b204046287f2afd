"""A report as one HTML page that loads nothing and runs nothing."""

import base64
import html
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf_idp.evaluation.extras import require
from tf_idp.evaluation.plots import plot_plan
from tf_idp.privacy.plan import Plan, guarantees
from tf_idp.privacy.statement import guarantee_rows
from tf_idp.storage.files import write_atomically

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; margin-bottom: 1rem; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .9rem; border-bottom: 1px solid #d8d8d8; text-align: left; }
th { unicode-bidi: plaintext; }
td { white-space: nowrap; }
thead th { border-bottom: 2px solid #555; }
img { width: 100%; margin-top: 1.5rem; }
.note { background: #fff6dd; padding: .6rem .9rem; }
</style>"""


def publish(
    title: str, parts: Sequence[str], plan: Plan | None, path: str | os.PathLike[str] | None
) -> str:
    """The page of `parts` and the plan. It is also written to `path`, if that is given."""
    if plan is not None:
        parts = [
            *parts,
            heading("Privacy plan"),
            table(guarantee_rows(guarantees(plan))),
            image(plot_plan(plan), "Each group's ε and share of influence over the steps"),
        ]
    text = "\n".join([_HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>", *parts, "</html>\n"])
    if path is not None:
        write_atomically(Path(path), text.encode())
    return text


def heading(text: str) -> str:
    return f"<h2>{html.escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def note(text: str) -> str:
    return f'<p class="note">{html.escape(text)}</p>'


def table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([html.escape(cell) for cell in row] for row in rows)
    head = "".join(f'<th scope="col">{cell}</th>' for cell in header)
    lines = [
        f'<tr><th scope="row">{first}</th>{"".join(f"<td>{cell}</td>" for cell in rest)}</tr>'
        for first, *rest in body
    ]
    return "\n".join(
        [f'<div class="scroll"><table><thead><tr>{head}</tr></thead>', *lines, "</table></div>"]
    )


def image(figure: Any, description: str) -> str:
    """As SVG with real text, so that the browser's fonts show names in any script."""
    file = io.BytesIO()
    with require("matplotlib").rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata={"Date": None})
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{data}">'
