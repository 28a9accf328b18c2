"""TorchRec's types. This is imported only once a caller has shown one, so TorchRec is optional."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .._errors import InvalidInputError
from ._collection import Call, call_all, look_up_all
from ._eager import eager
from ._names import some
from ._packed import Packed, unpack

if TYPE_CHECKING:
    from ._bag_collection import EmbeddingBagCollection


def pool_keyed(collection: EmbeddingBagCollection, features: Any) -> Any:
    """A `KeyedTensor`, from a `KeyedJaggedTensor`."""
    jagged = as_jagged(features)
    from torchrec import KeyedTensor

    if jagged.variable_stride_per_key():
        values = _pool_uneven(collection, jagged)
    else:
        values = collection._pool(pack(collection, jagged))
    if collection._configs is not None:
        # As the module does that it was converted from.
        values = values.float()
    return KeyedTensor(collection._names, collection._dims(), values)


def as_jagged(features: Any) -> Any:
    if hasattr(features, "variable_stride_per_key"):
        return features
    if type(features).__module__.startswith("tensordict"):
        from torchrec.sparse.tensor_dict import maybe_td_to_kjt

        return maybe_td_to_kjt(features, None)
    raise InvalidInputError(
        "an EmbeddingBagCollection takes (values, offsets, weights=None) or a KeyedJaggedTensor, "
        f"not a {type(features).__name__}. For a dict of ids, use EmbeddingCollection"
    )


def pack(collection: EmbeddingBagCollection, jagged: Any) -> Packed:
    """Its keys may be in any order, and it may have others too."""
    keys, (known, order) = jagged.keys(), collection._order
    if keys != known or not order:
        positions = {key: at for at, key in enumerate(keys)}
        if absent := [repr(it.key) for it in collection._features if it.key not in positions]:
            raise InvalidInputError(f"the KeyedJaggedTensor lacks the feature {some(absent)}")
        order = [positions[feature.key] for feature in collection._features]
        if not torch.compiler.is_compiling():
            collection._order = list(keys), order
    weights = None if collection._is_weighted is False else jagged.weights_or_none()
    if collection._is_weighted and weights is None:
        raise InvalidInputError("the collection is weighted, but the KeyedJaggedTensor is not")
    return Packed(jagged.values(), jagged.offsets(), weights, len(keys), order)


def uneven_calls(collection: EmbeddingBagCollection, jagged: Any) -> list[Call]:
    """Of keys that each have their own number of bags."""
    values, offsets, weights, _, order = pack(collection, jagged)
    starts = [0, *torch.tensor(jagged.stride_per_key()).cumsum(0).tolist()]
    return [
        (module, unpack(module, values, offsets[starts[key] : starts[key + 1] + 1], weights), {})
        for module, key in zip(collection.values(), order, strict=True)
    ]


@eager
def _pool_uneven(collection: EmbeddingBagCollection, jagged: Any) -> torch.Tensor:
    """Its inverse indices say which of a key's bags each example has."""
    pooled = call_all(uneven_calls(collection, jagged), look_up_all)
    if (inverse := jagged.inverse_indices_or_none()) is not None:
        indices = dict(zip(*inverse, strict=True))
        pairs = zip(pooled, collection._features, strict=True)
        pooled = [rows.index_select(0, indices[feature.key]) for rows, feature in pairs]
    if len({len(rows) for rows in pooled}) > 1:
        raise InvalidInputError("keys with different numbers of bags need inverse_indices")
    return torch.cat(pooled, dim=1)


def configs_of(collection: EmbeddingBagCollection) -> list[Any]:
    from torchrec import EmbeddingBagConfig, PoolingType

    return [
        EmbeddingBagConfig(
            name=name,
            # A table from `sparse_table` has no size, and takes any id.
            num_embeddings=module.num_embeddings or torch.iinfo(torch.int64).max,
            embedding_dim=module.embedding_dim,
            feature_names=[name],
            pooling=PoolingType.__members__.get(module.mode.upper(), PoolingType.NONE),
        )
        for name, module in collection.items()
    ]
