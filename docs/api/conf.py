"""Settings of the API reference. Build it with: sphinx-build -W docs/api build/api"""

import inspect
import re

from sphinx.util.inspect import stringify_signature

project = "ppdeep"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme = "furo"
html_title = "ppdeep API reference"
html_show_copyright = False
default_role = "py:obj"

autodoc_default_options = {"members": True, "undoc-members": True, "inherited-members": "Module"}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
python_maximum_signature_line_length = 100
strip_signature_backslash = True  # or an attribute such as model_ loses its underscore


def skip_foreign(app, scope, name, member, skip, options):
    """Of a class's members, keep the methods and properties that ppdeep defines."""
    if scope == "module":
        return None
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    is_ours = str(getattr(function, "__module__", "")).startswith("ppdeep")
    return None if is_ours and inspect.isroutine(function) else True


def escape_mathematics(app, what, name, member, options, lines):
    """Outside code and indented blocks, the bars of |det J| and the star of a shape [*batch, N] are no markup."""
    for index, line in enumerate(lines):
        if not line.startswith((" ", ">>>")):
            lines[index] = re.sub(r"(``.*?``)|\||(?<=\[)\*", lambda match: match[1] or rf"\{match[0]}", line)


def constructor_signature(app, what, name, member, options, signature, returns):
    """Show the arguments of ``__init__``, where autodoc would show those of an inherited ``__new__``."""
    if what == "class" and str(signature).startswith("(*args"):
        parameters = list(inspect.signature(member.__init__).parameters.values())[1:]
        return stringify_signature(inspect.Signature(parameters), unqualified_typehints=True), None
    return None


def keep_summary_whole(app, what, name, member, options, lines):
    """Napoleon reads a property's "this: that" as a type and a text. A semicolon stops it."""
    if what == "property" and lines:
        lines[0] = lines[0].replace(": ", "; ")


def setup(app):
    app.connect("autodoc-skip-member", skip_foreign)
    app.connect("autodoc-process-docstring", escape_mathematics)
    app.connect("autodoc-process-docstring", keep_summary_whole, priority=0)
    app.connect("autodoc-process-signature", constructor_signature)
