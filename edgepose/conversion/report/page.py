"""A conversion's report as one self-contained HTML page."""

from __future__ import annotations

import base64
from html import escape
from typing import Iterable, Sequence

import cv2

from edgepose.conversion.report.summary import Report
from edgepose.conversion.verification.comparison import MIN_PERSON_COUNT, Comparison, SampleResult
from edgepose.media.drawing import draw

_WORST_IMAGE_COUNT = 6
_SOURCE_TINT = (255, 200, 60)  # BGR
_RESULT_TINT = (40, 150, 255)
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 1.5rem auto; padding: 0 1rem; color: #222;
       background: #fff; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; line-height: 1.25 } h3 { margin-bottom: .25rem } p, li { max-width: 46rem }
table { border-collapse: collapse; width: 100%; max-width: 46rem }
td, th { padding: .25rem .6rem .25rem 0; text-align: left; border-bottom: 1px solid #ddd }
td + td, th + th { white-space: nowrap; font-variant-numeric: tabular-nums }
td:has(.bar) { width: 25% } .bar { height: .3em; background: #666 }
dfn { font-weight: 700; font-style: normal } code { white-space: nowrap }
.passed { color: #17692d } .failed { color: #b3261e; font-weight: 700 }
.swatch { display: inline-block; width: 1.2em; height: .6em; margin-right: .3em }
.images { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 } img { display: block; max-width: 100% } figcaption { font-size: .9em }
"""
_OKS_EXPLANATION = (
    "<p>The source and the converted model ran on the same images. <dfn>OKS</dfn> (object keypoint similarity) scores "
    "how close two poses are, relative to the person's size. <dfn>OKS lost</dfn> is 0% when the models agree exactly, "
    "and 100% for a person who is missing or extra. It measures agreement with the source, not accuracy.</p>"
    "<p>A joint that jumps between two equally likely positions does little harm. A small shift of every joint, or one "
    "joint that is always wrong, does more, so each has its own limit.</p>"
)


def render_report_page(report: Report) -> str:
    """Return `report` as an HTML document that loads no external resources."""
    status = "passed" if report.passed else "failed" if report.checks else "unchecked"
    title = escape(f"{report.output.name}, {report.spec.precision.upper()}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}: {status}</title><style>{_STYLE}</style>",
        f'<h1>{title}: <span class="{status}">{status}</span></h1>',
        _render_outcome(report),
    ]
    if report.checks:
        last_check = report.checks[-1]
        keypoint_rows = [([name], percent) for name, percent in last_check.get_loss_by_keypoint().items()]
        parts += ["<h2>Checks</h2>", _OKS_EXPLANATION, *map(_render_check, report.checks)]
        parts += [
            _render_worst_images(last_check),
            "<h2>Error by keypoint</h2>",
            _render_bars(["Keypoint"], keypoint_rows),
        ]
    if report.rank_layers_by_sensitivity():
        parts.append(_render_layers(report))
    return "\n".join(parts) + "\n</html>\n"


def _render_outcome(report: Report) -> str:
    source_name = escape(report.source.name)
    output_name = escape(report.output.name)
    if report.passed or not report.checks:
        outcome = f"<p>Converted {source_name}, and wrote {output_name}.</p>"
    else:
        outcome = (
            f'<p><span class="failed">Nothing was written</span> to {output_name}, because the converted model differs '
            f"too much from {source_name}. Any earlier file of that name is unchanged.</p>"
        )
        if report.spec.precision != "fp32":
            safer_precision = "fp16" if report.spec.precision == "int8" else "fp32"
            outcome += f"<p>For a closer match, convert with <code>--precision {safer_precision}</code>.</p>"
    items = "".join(f"<li>{escape(line)}" for line in report.lines() if not line.startswith(" "))
    return f"{outcome}<ul>{items}</ul>"


def _render_check(check: Comparison) -> str:
    subject = escape(check.subject[:1].upper() + check.subject[1:])
    parts = [f"<h3>{subject}, on all {len(check.samples)} images</h3>", _render_criteria(check, is_enforced=True)]
    if check.non_finite:
        names = escape(", ".join(check.non_finite))
        parts.append(f'<p class="failed">Failed: no image may give NaN or infinity, and these do: {names}.</p>')
    user_check = check.user_images
    if user_check is not None:
        parts.append(f"<h3>{subject}, on your {len(user_check.samples)} images alone</h3>")
        if not user_check.has_enough_people:
            parts.append(
                f"<p>These figures do not count. A reliable figure needs at least {MIN_PERSON_COUNT} people, and the "
                f"source finds {user_check.oks_error.person_count} in your images. "
                "Add more with <code>--check-images</code>.</p>"
            )
        parts.append(_render_criteria(user_check, is_enforced=user_check.has_enough_people))
    return "\n".join(parts)


def _render_criteria(check: Comparison, *, is_enforced: bool) -> str:
    lines = ["<table><tr><th>Measure<th>Value<th>Limit<th>Result"]
    for criterion in check.criteria:
        status = "ignored" if not is_enforced else "passed" if criterion.passed else "failed"
        lines.append(
            f"<tr><td>{criterion.name}<td>{criterion.percent:.2f}%<td>{criterion.limit_percent:g}%"
            f'<td class="{status}">{status}'
        )
    return "\n".join(lines) + "</table>"


def _render_worst_images(check: Comparison) -> str:
    source_swatch, result_swatch = (
        f'<span class="swatch" style="background:rgb{tint[::-1]}"></span>' for tint in (_SOURCE_TINT, _RESULT_TINT)
    )
    figures = "\n".join(
        _render_figure(sample, check.threshold) for sample in check.get_worst_samples(_WORST_IMAGE_COUNT)
    )
    return (
        f"<h2>Worst images</h2><p>{source_swatch}Blue is the source.<br>{result_swatch}Orange is the converted model."
        "</p><p>Orange is drawn on top, so blue shows only where the two differ. The images that lose the most OKS "
        "come first. Those named “sample” are mosaics of images that ship with edgepose.</p>"
        f'<div class="images">{figures}</div>'
    )


def _render_figure(result: SampleResult, threshold: float) -> str:
    image = result.sample.image
    for poses, tint in ((result.source, _SOURCE_TINT), (result.result, _RESULT_TINT)):
        image = draw(image, poses[poses.scores >= threshold], tint=tint)
    data = base64.b64encode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()).decode()
    oks_error = result.oks_error
    caption = escape(f"{result.sample.name}: {oks_error.percent:.1f}% OKS lost")
    person_count_text = f"{oks_error.person_count} {'person' if oks_error.person_count == 1 else 'people'}"
    return (
        f'<figure><img alt="{caption}" src="data:image/jpeg;base64,{data}">'
        f"<figcaption>{caption}<br>{person_count_text}, {oks_error.missing_count} missing, "
        f"{oks_error.extra_count} extra</figcaption></figure>"
    )


def _render_layers(report: Report) -> str:
    total_macs = max(sum(layer.multiply_adds for layer in report.layers), 1)
    rows = [
        (
            [layer.name, layer.precision.upper(), f"{layer.multiply_adds / total_macs:.1%}"],
            layer.int8_cost_percent or 0.0,
        )
        for layer in report.rank_layers_by_sensitivity()
    ]
    return (
        "<h2>Error by layer</h2><p>Each row gives the OKS lost when only that layer is in INT8. “Runs in” is its "
        "precision in the converted model, and “Work” is its share of the multiply-adds.</p>"
    ) + _render_bars(["Layer", "Runs in", "Work"], rows)


def _render_bars(column_names: Iterable[str], rows: Sequence[tuple[Sequence[str], float]]) -> str:
    max_value = max(max(value for _, value in rows), 1e-9)
    lines = [f"<table><tr>{''.join(f'<th>{name}' for name in column_names)}<th>OKS lost"]
    for cells, value in rows:
        bar = f'<div class="bar" style="width:{max(value, 0) / max_value:.1%}"></div>'
        lines.append(f"<tr>{''.join(f'<td>{escape(cell)}' for cell in cells)}<td>{value:.2f}%{bar}")
    return "\n".join(lines) + "</table>"
