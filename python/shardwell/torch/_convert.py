"""Moves a model's embeddings into tables."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from .. import _checks, _settings, _table_settings
from .._cluster import Cluster
from .._errors import InvalidInputError, MemoryFullError, ShardwellError
from .._job import Job
from . import _contents, _holders
from ._bag_collection import EmbeddingBagCollection, Feature
from ._binding import Binding, unnamed
from ._modules import Embedding, EmbeddingBag, TableModule
from ._names import plain_name, some, wrappers
from ._ranks import JobRanks, on_leader, settle
from ._weight import Weight, weights_of

Model = TypeVar("Model", bound=nn.Module)
IfExists = Literal["raise", "open", "replace"]
_SAMPLE_ROWS = 4096
_TORCHREC = "torchrec.modules.embedding_modules"


class _Source(NamedTuple):
    """A weight, the first module that holds it, and the table that it is to become."""

    path: str
    module: Any
    weight: nn.Parameter
    name: str | None
    # What is to initialize a weight that is on the `meta` device, if its model says.
    initialize: Any = None


def convert(
    model: Model,
    cluster: Cluster | Job,
    modules: Iterable[str | nn.Module] | None = None,
    *,
    optimizer: _settings.Optimizer | None = None,
    name: str | Mapping[str, str] | None = None,
    if_exists: IfExists = "raise",
    **settings: Any,
) -> Model:
    """Turns each `nn.Embedding` and `nn.EmbeddingBag` into a table, in place, and gives the model.

    TorchRec's `EmbeddingBagCollection` becomes Shardwell's, with the same keys in its state.

    `modules` chooses some of them: by path or as themselves, or through a module above them. The
    tables have the same weights, padding and ties, and take on the `torch.optim` optimizer that
    steps them unless `optimizer` gives them their own. `settings` are those of `sparse_table`.

    The tables go when the model does. With a `name` they stay, as `f"{name}/{path}"`, or under
    the names that a dict has for their paths. `if_exists` says whether a table that has the name
    already is an error, is opened with the rows that it has, or is replaced.

    If the connection has joined a job, all ranks call this, and share the lowest rank's tables.
    """
    if not isinstance(model, nn.Module) or not isinstance(cluster, Cluster | Job):
        raise InvalidInputError("the arguments are (model, cluster or job)")
    _checks.choice("if_exists", if_exists, IfExists)
    if if_exists != "raise" and name is None:
        raise InvalidInputError("if_exists is for tables that have a name")
    if wrappers(model):
        raise InvalidInputError("convert the model before it is wrapped in DistributedDataParallel")
    wire = _table_settings.to_wire(**settings, **({"optimizer": optimizer} if optimizer else {}))
    sources = _sources(model, modules, name)
    if not sources:
        return model
    job = cluster if isinstance(cluster, Job) else _job_of(cluster)
    connection = cluster._cluster if isinstance(cluster, Job) else cluster
    bindings = _make_tables(connection, job, sources, wire, if_exists)
    were_meta = {source.weight for source in sources if source.weight.is_meta}
    for source, binding in zip(sources, bindings, strict=True):
        binding.size, binding.adopts = len(source.weight), optimizer is None
        binding.job, binding.is_shared = job, job is not None and job.size > 1
        binding.is_in_job = binding.is_shared
        _step_in_backward(Weight.take_over(source.weight, binding))
    taken = {source.weight for source in sources}
    for module in model.modules():
        if any(it in taken for it in module._parameters.values()):
            _holders.attach(module)
            _become_table_module(module, module._parameters.get("weight") in were_meta)
    for module in model.modules():
        _become_bag_collection(module)
    for source in sources:
        if source.initialize and "init" not in wire and _uniform(source.initialize) is None:
            source.initialize(source.weight)
    return model


def _job_of(cluster: Cluster) -> Job | None:
    jobs = [job for job in cluster._jobs if not job._has_ended and job.size > 1]
    if len(jobs) > 1:
        raise InvalidInputError("the connection is in several jobs; write convert(model, job)")
    return jobs[0] if jobs else None


def _sources(model: nn.Module, chosen: Any, name: Any) -> list[_Source]:
    paths = [(plain_name(model, at), it) for at, it in model.named_modules(remove_duplicate=False)]
    embeddings = [(at, it) for at, it in paths if isinstance(it, nn.Embedding | nn.EmbeddingBag)]
    if chosen is not None:
        is_one = isinstance(chosen, str | nn.Module)
        below = {it for one in ([chosen] if is_one else chosen) for it in _below(dict(paths), one)}
        embeddings = [(path, module) for path, module in embeddings if module in below]
    if not embeddings and not weights_of(model):
        raise InvalidInputError("the model has no nn.Embedding or nn.EmbeddingBag to convert")
    sources: dict[torch.Tensor, _Source] = {}
    theirs: list[Any] = list(filter(_is_torchrecs, model.modules()))
    initializers = {
        module.embedding_bags[config.name]: config.init_fn
        for module in theirs
        for config in module.embedding_bag_configs()
    }
    for path, module in embeddings:
        weight = module._parameters.get("weight")
        if type(weight) is nn.Parameter and weight.is_floating_point():
            initialize = initializers.get(module) if weight.is_meta else None
            sources.setdefault(weight, _Source(path, module, weight, _name(name, path), initialize))
        elif not isinstance(weight, Weight):
            raise InvalidInputError(
                f"the weight of {path or 'the model'!r} is not a plain parameter. Remove its "
                "parametrization, or choose the other modules with modules="
            )
    if isinstance(name, Mapping):
        if unknown := set(name) - {source.path for source in sources.values()}:
            raise InvalidInputError(
                f"name has {some(sorted(map(repr, unknown)))}, which is not converted"
            )
        if len(set(name.values())) < len(name):
            raise InvalidInputError("name gives two modules one table; tie their weights instead")
    return list(sources.values())


def _below(paths: dict[str, nn.Module], chosen: Any) -> list[nn.Module]:
    module = paths.get(chosen) if isinstance(chosen, str) else chosen
    if not any(module is it for it in paths.values()):
        raise InvalidInputError(f"{chosen!r} is not a module of the model")
    assert module is not None
    found = [it for it in module.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag)]
    if not found:
        raise InvalidInputError(f"{chosen!r} has no nn.Embedding or nn.EmbeddingBag")
    return list(found)


def _name(name: Any, path: str) -> str | None:
    if isinstance(name, Mapping):
        return _checks.text("a table's name", name[path]) if path in name else None
    return None if name is None else _checks.text("name", name) + (f"/{path}" if path else "")


def _make_tables(
    cluster: Cluster, job: Job | None, sources: list[_Source], wire: dict[str, Any], if_exists: str
) -> list[Binding]:
    scope = None
    if job is not None:
        # A rank that comes back finds the tables by these names.
        job._conversions += 1
        scope = f"{job.name}/{job._conversions}"
    names = [source.name or unnamed(source.path, scope) for source in sources]
    # Drawn on every rank, so that their generators stay in step.
    settings = [_settings_of(source, wire) for source in sources]
    made: list[Binding] = []

    def make() -> None:
        named = {source.name for source in sources if source.name is not None}
        existing = named & set(cluster.tables()) if named else set()
        if existing and if_exists == "raise":
            raise InvalidInputError(
                f"table {min(existing)!r} exists. Pass if_exists='open' to go on with its rows, "
                "or if_exists='replace' to start from the model's"
            )
        try:
            for source, name, its in zip(sources, names, settings, strict=True):
                if name in existing and if_exists == "open":
                    made.append(Binding.of(cluster._open(name, {**wire, "dim": its["dim"]})))
                    continue
                if source.name is None:
                    made.append(Binding.create(cluster, name, its))
                else:
                    made.append(Binding(cluster._open(name, its, replace=True)))
                _fill(made[-1], source)
        except BaseException:
            for name in {binding.table.name for binding in made} - existing:
                with contextlib.suppress(ShardwellError):
                    cluster.drop(name)
            raise

    ranks = JobRanks(job) if job is not None and job.size > 1 and not job._is_returning else None
    if job is None or not job._is_returning or not set(names) <= set(cluster.tables()):
        on_leader(ranks, make)
    for source, name, its in list(zip(sources, names, settings, strict=True))[len(made) :]:
        made.append(Binding.of(cluster._open(name, {**wire, "dim": its["dim"]})))
        if source.name is None:
            made[-1].hold()
    if ranks is not None:
        settle(ranks, made)
    return made


def _settings_of(source: _Source, wire: dict[str, Any]) -> dict[str, Any]:
    count, dim = source.weight.shape
    settings = {**wire, "dim": dim}
    if source.weight.is_meta:
        # Rows are made when they are first read, as the module would have drawn them.
        init = _uniform(source.initialize) or _settings.Normal(std=1)
        settings.setdefault("init", _settings.to_wire(init))
        settings["init_key"] = int(torch.randint(2**62, (), device="cpu"))
        return settings
    try:
        _contents.check_rows(None, source.weight.detach(), dim)
        if count > (wire.get("max_rows") or count):
            raise InvalidInputError(f"its {count} rows are over max_rows")
    except InvalidInputError as error:
        raise InvalidInputError(
            f"{source.path or 'the model'!r} cannot be converted: {error}"
        ) from None
    settings.setdefault("init", _settings.to_wire(_init_like(source.weight.detach())))
    if source.name is None:
        # The made-up name must not decide what further ids start from.
        settings["init_key"] = hash((torch.initial_seed(), *source.path.encode())) % 2**64
    return settings


def _uniform(initialize: Any) -> _settings.Init | None:
    """TorchRec's default, which the servers can draw themselves."""
    if getattr(initialize, "func", None) is not nn.init.uniform_ or set(initialize.keywords) != {
        "a",
        "b",
    }:
        return None
    low, high = initialize.keywords["a"], initialize.keywords["b"]
    return _settings.Constant(low) if low == high else _settings.Uniform(low, high)


def _init_like(rows: torch.Tensor) -> _settings.Init:
    """Further ids, and rows that have expired, start at the scale of the module's rows."""
    sample = rows[:: 1 + len(rows) // _SAMPLE_ROWS].double()
    scale = float(f"{sample.square().mean().sqrt().item():.1g}")
    # Weights above 1 have been trained, and say nothing of where they started.
    return _settings.Normal(std=min(scale, 1)) if scale > 0 else _settings.Constant(0)


def _fill(binding: Binding, source: _Source) -> None:
    table, weight = binding.table, source.weight
    try:
        if not weight.is_meta:
            _contents.write(table._native, np.arange(len(weight), dtype=np.int64), weight)
        elif source.module.padding_idx is not None:
            table.assign([source.module.padding_idx], np.zeros((1, table.dim)))
    except MemoryFullError:
        raise MemoryFullError(
            f"the servers have no memory for the rows of {source.path!r}"
        ) from None


def _become_table_module(module: Any, is_unwritten: bool) -> None:
    """Any other module keeps its class, and reaches the rows through `torch.nn.functional`."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        # DDP would expect a sparse tensor as the weight's gradient.
        module.sparse = False
        if isinstance(module.weight, Weight) and module.padding_idx is not None:
            module.weight._binding.padding_ids.add(module.padding_idx)
    kinds: dict[type, type[TableModule]] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}
    kind = kinds.get(type(module))
    if kind is not None and module.max_norm is None and not module.scale_grad_by_freq:
        module.__class__ = kind
        module._start("init" if is_unwritten else None)


def _step_in_backward(weight: Any) -> None:
    """`apply_optimizer_in_backward` has hooked a node that the weight no longer has."""
    applied = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
    if applied is not None and weight in applied.param_to_optim_hook_handle_map:

        def step(weight: Any) -> None:
            for optimizer in weight._in_backward_optimizers:
                optimizer.step()
            weight.grad = None

        weight.register_post_accumulate_grad_hook(step)


def _is_torchrecs(module: nn.Module) -> bool:
    return _TORCHREC in sys.modules and isinstance(
        module, sys.modules[_TORCHREC].EmbeddingBagCollection
    )


def _become_bag_collection(module: Any) -> None:
    """A subclass of TorchRec's, or one with bags that were left out, calls its bags one by one."""
    torchrec: Any = sys.modules.get(_TORCHREC)
    if torchrec is None or type(module) is not torchrec.EmbeddingBagCollection:
        return
    bags = module.embedding_bags.values()
    if not all(type(it) is EmbeddingBag for it in bags):
        return
    configs, is_weighted = module.embedding_bag_configs(), module.is_weighted()
    pairs = zip(configs, torchrec.get_embedding_names_by_table(configs), strict=True)
    features = [
        Feature(name, key, config.name)
        for config, names in pairs
        for name, key in zip(names, config.feature_names, strict=True)
    ]
    module.__class__ = EmbeddingBagCollection
    module._start(features, is_weighted, configs)
