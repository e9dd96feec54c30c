"""A small inline-XBRL 10-K with the traps of the real ones."""


def _context(name, period, segment=""):
    return f'<x:context id="{name}"><x:entity>{segment}</x:entity><x:period>{period}</x:period></x:context>'


def _fact(tag, context, text, attributes='scale="6" decimals="-6"'):
    return f'<ix:nonFraction name="us-gaap:{tag}" contextRef="{context}" {attributes}>{text}</ix:nonFraction>'


def annual_report(ticker="TEST", filler_paragraphs=3, form="10-K"):
    year = "<x:startDate>2025-01-01</x:startDate><x:endDate>2025-12-31</x:endDate>"
    contexts = [
        _context("year", year),
        _context("segment", year, "<x:segment>Widgets</x:segment>"),
        _context("quarter", "<x:startDate>2025-10-01</x:startDate><x:endDate>2025-12-31</x:endDate>"),
        _context("now", "<x:instant>2025-12-31</x:instant>"),
        _context("before", "<x:instant>2024-12-31</x:instant>"),
    ]
    rows = {
        "Widget revenue": _fact("Revenues", "segment", "700"),
        "Last quarter": _fact("Revenues", "quarter", "300"),
        "Revenue": _fact("Revenues", "year", "1,200"),
        "Net loss": "(" + _fact("NetIncomeLoss", "year", "45", 'scale="6" sign="-"') + "</td><td>)",
        "Cash a year ago": _fact("CashAndCashEquivalentsAtCarryingValue", "before", "80"),
        "Cash": _fact("CashAndCashEquivalentsAtCarryingValue", "now", "9,037"),
    }
    table = "".join(f"<tr><td><p>{label}</p></td><td/><td>$</td><td>{cell}</td></tr>" for label, cell in rows.items())
    rounded = _fact("CashAndCashEquivalentsAtCarryingValue", "now", "9.0", 'scale="9" decimals="-8"')
    filler = "<p>The company makes widgets and sells them to many customers around the world.</p>" * filler_paragraphs
    return f"""<?xml version="1.0" encoding="utf-8"?>
<html xmlns="http://www.w3.org/1999/xhtml" xmlns:ix="http://www.xbrl.org/2013/inlineXBRL" xmlns:x="urn:x"><body>
<div style="display: none"><ix:header><ix:hidden>HIDDEN</ix:hidden>{"".join(contexts)}</ix:header></div>
<p>Form <ix:nonNumeric name="dei:DocumentType" contextRef="year">{form}</ix:nonNumeric> of
<ix:nonNumeric name="dei:TradingSymbol" contextRef="year">{ticker}</ix:nonNumeric></p>
<p>Cash was ${rounded} billion.</p>{filler}<p>Statements (in millions)</p><table>{table}</table>{filler}
</body></html>""".encode()
