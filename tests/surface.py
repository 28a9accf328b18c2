"""Prints every public Python name with its signature, and every command with its flags."""

import ast
import inspect
import re
import textwrap

import support

import shardwell as sw
import shardwell.federated
import shardwell.pyg
import shardwell.torch
import shardwell.torch.accelerate
import shardwell.torch.lightning

MODULES = [sw, sw.torch, sw.torch.accelerate, sw.torch.lightning, sw.pyg, sw.federated]
# Users get these from calls, so their constructors are no promise.
GIVEN = {
    "Checkpoint",
    "Cluster",
    "DenseTable",
    "Federation",
    "Graph",
    "Job",
    "LocalCluster",
    "Model",
    "Neighbors",
    "Round",
    "SparseTable",
    "Step",
    "Subgraph",
    "Task",
    "Walks",
}
PROTOCOLS = ["__enter__", "__getitem__", "__iter__", "__len__"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    kept = [
        it.replace(annotation=it.empty) for it in parameters if not re.match(r"self$|_", it.name)
    ]
    return str(inspect.Signature(kept))


def members(kind):
    """Those that Shardwell defines, with the fields and attributes that its source names."""
    for base in (it for it in reversed(kind.__mro__) if it.__module__.startswith("shardwell")):
        yield from dict.fromkeys(vars(base).get("__annotations__", ())).items()
        for name, value in vars(base).items():
            if inspect.isfunction(value):
                yield from dict.fromkeys(stored(value)).items()
            yield name, value if callable(value) or isinstance(value, property) else None


def stored(function):
    tree = (
        ast.parse(textwrap.dedent(inspect.getsource(function)))
        if function.__code__.co_filename.startswith(sw.__path__[0])
        and not hasattr(function, "__wrapped__")
        else ast.Pass()
    )
    targets = (it for it in ast.walk(tree) if isinstance(it, ast.Attribute))
    return [
        it.attr
        for it in targets
        if isinstance(it.ctx, ast.Store) and ast.unparse(it.value) == "self"
    ]


def public():
    """Each name, and what it stands for unless that is a plain attribute."""
    for module in MODULES:
        names = vars(module) if hasattr(module, "__path__") else module.__all__
        for name in sorted(it for it in names if not it.startswith("_")):
            if (value := getattr(module, name)) not in MODULES:
                yield (path := f"{module.__name__}.{name}"), value
                for name, member in (
                    sorted(dict(members(value)).items()) if inspect.isclass(value) else ()
                ):
                    if not name.startswith("_") or name in PROTOCOLS:
                        yield f"{path}.{name}", member


def commands(*words):
    text = support.shardwell(*words, "-h").stdout.partition("\nExample")[0]
    usage = re.search(r"^Usage: .*", text, re.M)[0]
    positions = re.findall(r"^  ([<\[]\S+)", text, re.M)
    yield " ".join(
        [
            "shardwell",
            *words,
            *sorted(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.M)),
            *positions,
        ]
    )
    if "<COMMAND>" in usage:
        for name in sorted(set(re.findall(r"^  (\w[\w-]*)  ", text, re.M)) - {"help"}):
            yield from commands(*words, name)


def describe():
    for path, value in public():
        is_made_by_users = not inspect.isclass(value) or (
            value.__name__ not in GIVEN and not issubclass(value, Exception)
        )
        yield path + (signature(value) if callable(value) and is_made_by_users else "")
    yield from commands()


if __name__ == "__main__":
    print(*describe(), sep="\n")
