"""Groups near-duplicate images: re-encoded and resized versions of one image.

Similar images are near-duplicates if their distance is within what re-encoding can cause. Where
most of a class is similar, as for one form or one product, they must also be much closer to each
other than to the other images.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_mcvsvm.data import similarity
from keras_mcvsvm.data.dataset import Dataset, Split
from keras_mcvsvm.data.preprocessing import PixelRange
from keras_mcvsvm.data.signatures import Signatures, compute_signatures
from keras_mcvsvm.data.stratification import compute_strata

_log = logging.getLogger(__name__)
# In a static scene, near-duplicates are this many times closer than the nearest other image.
_SEPARATION_FACTOR = 2
# A static scene has more than this many images, and more than this fraction of a class.
_STATIC_SCENE_MINIMUMS = ((10, 0.5), (3, 0.75))
type GroupFinder = Callable[[Sequence[Split], PixelRange], np.ndarray]


class Matches(NamedTuple):
    """The result of comparing a set of images with each other, with identical ones merged.

    Attributes:
        signatures: The signatures of the unique images.
        inverse: The index of the unique image for each image.
        groups: The group id of each unique image.
        has_lookalike: Whether a unique image is similar to one in another group.
        in_static_scene: Whether it is part of a static scene.
        max_distances: The bound that its lookalikes set on a near-duplicate's distance.
    """

    signatures: Signatures
    inverse: np.ndarray
    groups: np.ndarray
    has_lookalike: np.ndarray
    in_static_scene: np.ndarray
    max_distances: np.ndarray


def assign_duplicate_groups(splits: Sequence[Split], pixel_range: PixelRange) -> np.ndarray:
    """Returns an id for each image of `splits`, which near-duplicates share."""
    matches = match_images(splits, pixel_range)
    if count := matches.in_static_scene.sum():
        message = "%d images share a static scene, so only very close ones count as near-duplicates"
        _log.info(message, count)
    return matches.groups[matches.inverse]


def match_images(splits: Sequence[Split], pixel_range: PixelRange) -> Matches:
    signatures = compute_signatures(splits, pixel_range)
    _, unique, inverse = np.unique(signatures.digests, return_index=True, return_inverse=True)
    labels = compute_strata(np.concatenate([split.labels for split in splits]))[unique]
    signatures = signatures.subset(unique)
    pairs = similarity.find_similar_pairs(signatures)
    signatures = signatures.cache_details(len(np.unique(pairs)))
    distances = similarity.compute_distances(signatures, signatures, pairs)
    is_match = distances <= similarity.compute_max_distances(signatures, signatures, pairs)
    in_static_scene = _find_static_scenes(label_components(pairs, len(labels)), labels)
    if in_static_scene.any():
        is_match = _keep_separated_matches(pairs, distances, is_match, in_static_scene, labels)
    order = np.argsort(distances[is_match], kind="stable")
    groups = _merge_matches(signatures, pairs[is_match][order])
    separations = _compute_separations(pairs, distances, groups)[groups]
    # Outside a static scene, a lookalike restricts only the wider tolerance for resized images.
    floors = np.where(in_static_scene, 0, similarity.compute_reencoding_distances(signatures.sizes))
    max_distances = np.maximum(separations / _SEPARATION_FACTOR, floors)
    has_lookalike = np.isfinite(separations)
    return Matches(signatures, inverse, groups, has_lookalike, in_static_scene, max_distances)


def find_split_leaks(data: Dataset, name: str) -> np.ndarray:
    """Returns a mask of the images in split `name` with a near-duplicate in another split."""
    group_ids = _get_group_ids(data)
    return np.isin(group_ids.pop(name), np.concatenate([*group_ids.values()]))


def find_label_conflicts(data: Dataset, name: str) -> np.ndarray:
    """Returns a mask of the images in split `name` with a near-duplicate in another class."""
    group_ids = _get_group_ids(data)
    pairs = [np.column_stack([group_ids[key], s.labels]) for key, s in data.splits.items()]
    unique_pairs = np.unique(np.concatenate(pairs), axis=0)
    groups, class_counts = np.unique(unique_pairs[:, 0], return_counts=True)
    return np.isin(group_ids[name], groups[class_counts > 1])


def count_duplicates(data: Dataset) -> dict[str, int]:
    return {
        "test_in_another_split": int(find_split_leaks(data, "test").sum()),
        "val_in_another_split": int(find_split_leaks(data, "val").sum()),
        "under_two_classes": sum(int(find_label_conflicts(data, s).sum()) for s in data.splits),
    }


def _get_group_ids(data: Dataset) -> dict[str, np.ndarray]:
    return {name: np.asarray(split.duplicate_group_ids) for name, split in data.splits.items()}


def label_components(pairs: np.ndarray, count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    adjacency = coo_array((np.ones(len(pairs)), pairs.T), (count, count))
    return csgraph.connected_components(adjacency, directed=False)[1]


def _find_static_scenes(components: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns a mask of the images in components that contain most of a class."""
    class_sizes, is_static = np.bincount(labels), np.zeros(len(labels), bool)
    keys, counts = np.unique(components.astype(int) * len(class_sizes) + labels, return_counts=True)
    ids, classes = np.divmod(keys, len(class_sizes))
    sizes = np.bincount(components)[ids]
    for min_size, min_fraction in _STATIC_SCENE_MINIMUMS:
        is_dominant = (sizes > min_size) & (
            counts > np.maximum(min_fraction * class_sizes[classes], 1)
        )
        is_static[ids[is_dominant]] = True
    return is_static[components]


def _compute_separations(
    pairs: np.ndarray, distances: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Returns the distance from each group id to the nearest similar image outside it."""
    separations, pair_groups = np.full(len(groups), np.inf), groups[pairs]
    is_external = pair_groups[:, 0] != pair_groups[:, 1]
    np.minimum.at(separations, pair_groups[is_external], distances[is_external, None])
    return separations


def _keep_separated_matches(
    pairs: np.ndarray,
    distances: np.ndarray,
    is_match: np.ndarray,
    in_static_scene: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray:
    """Drops the longest matches of a static scene's components until each is small and isolated."""
    first = pairs[:, 0]
    while True:
        components = label_components(pairs[is_match], len(labels))
        longest = np.zeros(len(labels))
        np.maximum.at(longest, components[first[is_match]], distances[is_match])
        is_near = _SEPARATION_FACTOR * longest >= _compute_separations(pairs, distances, components)
        is_invalid = in_static_scene & (
            is_near[components] | _find_static_scenes(components, labels)
        )
        is_long = _SEPARATION_FACTOR * distances > longest[components[first]]
        if not (is_dropped := is_match & is_invalid[first] & is_long).any():
            return is_match
        is_match = is_match & ~is_dropped


def _merge_matches(signatures: Signatures, pairs: np.ndarray) -> np.ndarray:
    """Merges the groups of each pair in turn, and returns the group ids.

    Every member of a group matches its representative, so matches do not form chains.
    """
    groups, areas = list(range(len(signatures.sizes))), signatures.sizes.prod(axis=1).tolist()
    members = {index: [index] for index in np.unique(pairs).tolist()}
    matched, rejected = set(map(frozenset, pairs.tolist())), set()

    def match_representative(representative: int, indices: list[int]) -> bool:
        others = [i for i in indices if frozenset((representative, i)) not in matched]
        if not others:
            return True
        arguments = signatures, signatures, np.array([(representative, i) for i in others])
        limits = similarity.compute_max_distances(*arguments)
        return bool(
            similarity.are_similar(*arguments).all()
            and (similarity.compute_distances(*arguments) <= limits).all()
        )

    for pair in pairs.tolist():
        ids = (groups[index] for index in pair)
        source, target = sorted(ids, key=lambda id_: (len(members[id_]), areas[id_]))
        if source == target or (source, target) in rejected:
            continue
        if match_representative(target, members[source]):
            for index in members[source]:
                groups[index] = target
            members[target] += members.pop(source)
        else:
            rejected.add((source, target))
    return np.unique(groups, return_inverse=True)[1]
