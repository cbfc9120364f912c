"""Labelled rows, as text and as a notebook's table."""

import html

Rows = list[tuple[str, str]]


class Tabular:
    """Shows the `_rows` of a subclass as its repr, and as a table in a notebook."""

    def _rows(self) -> Rows:
        raise NotImplementedError

    def _title(self) -> str:
        return f"safefit {type(self).__name__.lower()}"

    def __repr__(self) -> str:
        return in_columns(self._title(), self._rows())

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(f"<tr><th {left}>{a}</th><td {left}>{html.escape(b)}</td></tr>" for a, b in self._rows())
        # Without these classes, MathJax would typeset whatever lies between two dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{self._title()}</caption>{rows}</table>'


def in_columns(title: str, rows: Rows) -> str:
    width = max([9, *(len(label) for label, _ in rows)])
    return "\n".join([title, *(f"  {label:<{width}} {text}" for label, text in rows)])
