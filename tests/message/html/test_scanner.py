"""Text extraction from HTML: tags, comments, character references and word boundaries."""

import pytest

from tests.support.reading import build_html_message, extract_text, extract_words


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("lan<!-- a > b -->tern", "lantern"),
        ("lan<!-->tern <!-- x --!>oil", "lantern oil"),
        ("lan<b></b>t<made-up x>ern", "lantern"),
        ("<h1>one</h1>two<br>three<table><tr><td>four<td>five</table>", "one two three four five"),
        ("&#108;an&#x74;ern&nbsp;caf&eacute; &amp &copy2 &bogus; &#150;", "lantern café & ©2 &bogus; –"),
        ("lan&shy;te&#8203;r\ufeffn", "lantern"),
        ("<title>t</title><style>p > a {}</style><script>a<b; '<p>x</p>'</SCRIPT>shown", "shown"),
        ('<!DOCTYPE html><?xml v?><a title="a > b">shown</a>', "shown"),
        ("<head><body><font face=x>under < 5 <b>coins", "under < 5 coins"),
        ("<textarea><!--</textarea>shown<!-- x -->", "<!-- shown"),
        ("<title></script>x</titles></title >shown", "shown"),
        ("</p title='>x'>shown", "shown"),
        ("<div style=display:inline>lan</div>tern<span style=display:block>oil</span>can", "lantern oil can"),
        ("<svg><script/><text><![CDATA[one]]></text><text>t<tspan>wo</tspan></text></svg>", "one two"),
        ("shown <a href='never closed", "shown"),
    ],
)
def test_extracted_text_matches_browser_rendering(body, expected):
    assert extract_text(build_html_message(body)) == expected


@pytest.mark.parametrize(
    "style",
    [
        "display:none",
        "font-size:0",
        "display:inline-block;width:0;overflow:hidden",
        "position:absolute;left:-999em",
    ],
)
def test_hidden_letters_inside_a_word_do_not_split_it(style):
    assert (
        extract_text(build_html_message(f'lan<span style="{style}">xyz</span>te<i style="{style}">q</i>rn'))
        == "lantern"
    )


def test_plain_text_keeps_its_angle_brackets():
    assert extract_words("Subject: s\n\nuse <script> and <b>") == {"use", "script", "and", "b"}
