"""Makes the API reference show each docstring's example as code."""

from typing import Any

import griffe


class Doctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        # Griffe reads doctests only under the plural; under the singular, ">>>" is a quotation.
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
