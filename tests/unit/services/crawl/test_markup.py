"""Markup that changes what a page says."""

import pytest

from afm_services.crawl.parsing import main_text

FILLER = "<p>" + "The museum lists each clock that it owns, and who made it. " * 8 + "</p>"


@pytest.mark.parametrize(
    "frame",
    ["<p>Here {} stands.</p>", "<ul><li>Here {} stands.</li></ul>", "<table><tr><td>Here {} stands.</td></tr></table>"],
)
@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("10<sup>6</sup>", "10^6"),
        ("10<sup>−3</sup>, 2<sup><i>n</i>+1</sup> or 2<sup>2<sup>k</sup></sup>", "10^−3, 2^{n+1} or 2^{2^k}"),
        ('10<span style="vertical-align: super">6</span>', "10^6"),
        ("H<sub>2</sub>O, 101<sub>2</sub> or x<sub>i</sub>y", "H_2O, 101_2 or x_{i}y"),
        ("the 21<sup>st</sup> Acme<sup>®</sup><sup></sup>", "the 21st Acme®"),
        ('1887<sup><a href="#n3">3</a></sup>', "1887[3]"),
        ('1887<a href="#n3"><sup>3</sup></a>', "1887[3]"),
        ('1887<a class="footnote-ref" href="#n3">3</a>', "1887[3]"),
        ('1887<sup class="reference"><a href="#n3"><span>[</span>3<span>]</span></a></sup>', "1887[3]"),
        ('1887<sup><a href="/notes">3</a></sup>', "1887[3]"),
        ('port <a href="/ports#web">80</a> in 1887<a href="#n3">3</a>', "port 80 in 1887[3]"),
        ("<span hidden>000</span>42", "42"),
        (
            '<span class="mwe-math-element"><span style="display: none"><math alttext="x^2"></math></span>'
            '<img class="mwe-math-fallback-image-inline" alt="x^2"></span>',
            r"\(x^2\)",
        ),
        ("3<sup>1</sup>&frasl;<sub>4</sub>", "3 1/4"),
        ('<span class="frac">3<span>+</span><span class="num">1</span>⁄<span class="den">4</span></span>', "3 1/4"),
        ('<time class="date">May 1911</time> or <time datetime="1912-06"></time>', "May 1911 or 1912-06"),
        ('<output>7</output> or <meter value="0.6"></meter>', "7 or 0.6"),
        ("<del>$20</del><ins>$15</ins> or <s>very <b>old</b></s>", "~~$20~~$15 or ~~very old~~"),
        ('<span style="text-decoration: line-through">20</span>15', "~~20~~15"),
        ("<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math>", r"\(\frac{1}{x^{2}}\)"),
        ("<m:math><m:msqrt><m:mn>2</m:mn></m:msqrt></m:math>", r"\(\sqrt{2}\)"),
        ("<math><mroot><mi>x</mi><!-- cube --><mn>3</mn></mroot></math>", r"\(\sqrt[3]{x}\)"),
        ("<math><mmultiscripts><mi>C</mi><mprescripts/><none/><mn>14</mn></mmultiscripts></math>", r"\({}^{14}C\)"),
        (
            '<math><semantics><mi>π</mi><annotation encoding="application/x-tex">\\pi</annotation></semantics></math>',
            r"\(\pi\)",
        ),
        ('<script type="math/tex">x^2</script> or <img class="latex" alt="y^2" src="y.png">', r"\(x^2\) or y^2"),
    ],
)
def test_markup_that_bears_on_the_meaning_is_spelled_out(frame, html, text):
    assert f"Here {text} stands." in read(frame.format(html))


def test_cells_keep_their_dates_ticks_and_struck_text():
    cells = '<td><time>1911</time></td><td><img alt="Yes" src="tick.png"></td><td>1<br>2</td>'
    rows = f'<tr>{cells}</tr><tr style="text-decoration:line-through"><td>Old</td><td>No</td><td>3</td></tr>'
    assert "| 1911 | Yes | 1 2 |\n| ~~Old~~ | ~~No~~ | ~~3~~ |" in read(f"<table>{rows}</table>").replace(" \n", "\n")


def test_numbered_lists_keep_their_numbers():
    inner = '<ol type="a"><li>Hours</li><li>Minutes</li></ol>'
    text = read(f'<ol start="3"><li><b>Wind</b> it</li><li><p>Set it</p>{inner}</li><li value="9">Hang it</li></ol>')
    assert all(item in text for item in ("3. Wind it", "4. Set it", "a. Hours", "b. Minutes", "9. Hang it"))
    assert "2. Silver" in read("<ol reversed><li>Silver</li><li>Gold</li></ol>")


def read(html):
    return main_text(f"<html><body><article>{FILLER}{html}</article></body></html>".encode(), "text/html", "utf-8")[
        "text"
    ]
