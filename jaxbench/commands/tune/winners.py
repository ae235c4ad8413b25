"""Maintains the output file of `tune`, which accumulates the winners of successive searches."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxbench.formats.destination import Destination
from jaxbench.formats.read import WINNER_KEYS, read_winners
from jaxbench.report.render_json import render_json

Winner = dict[str, Any]  # the JSON of one tuning group, which includes its best candidate


def select_earlier_winners(
    groups: Sequence[Winner], earlier_winners: Iterable[Winner]
) -> list[Winner]:
    """Return each entry of `earlier_winners` unless `groups` has a confirmed winner for its key.

    The key is the family, axes, device and JAX version. Omit entries that have no best candidate.
    If several entries have the same key, keep the first confirmed entry, or else the first entry.
    """

    def get_group_key(group: Winner) -> str:
        return repr([group[name] for name in ("family", "axes", "device", "jax")])

    replaced_keys = {get_group_key(group) for group in groups if group["is_confirmed"]}
    # A winner is also outdated if the new search has shown that it is slower.
    outdated_settings = [
        (get_group_key(group), candidate["axes"])
        for group in groups
        for candidate in group.get("candidates", ())
        if candidate["verdict"] == "slower"
    ]
    winners_by_key: dict[str, Winner] = {}
    for group in sorted(earlier_winners, key=lambda group: not group["is_confirmed"]):
        key = get_group_key(group)
        if (
            group["best"]
            and key not in replaced_keys
            and (key, group["best"]) not in outdated_settings
        ):
            winners_by_key.setdefault(key, group)
    return list(winners_by_key.values())


class WinnersFile:
    """A file of tuning winners that several jobs may write concurrently.

    Each save rereads the file under a lock, because another job may have changed it.
    """

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._saved_winners: list[Winner] = []  # the winners that the previous save wrote
        self.earlier_winners = self._read_winners()

    def save_search(self, search: dict[str, Any]) -> None:
        """Write `search`, the JSON of one search, together with the other searches' winners.

        Drop another search's winner if `search` has a confirmed winner for the same group.
        """
        with self.destination.lock():
            other_winners = [
                winner for winner in self._read_winners() if winner not in self._saved_winners
            ]
            self.earlier_winners = select_earlier_winners(
                [], [*other_winners, *self.earlier_winners]
            )
            retained_winners = select_earlier_winners(search["groups"], self.earlier_winners)
            self.destination.write(render_json(search | {"earlier": retained_winners}))
        self._saved_winners = [
            {key: group[key] for key in WINNER_KEYS} for group in search["groups"]
        ]

    def _read_winners(self) -> list[Winner]:
        path = self.destination.path
        has_content = not self.destination.is_stream and path.exists() and path.stat().st_size
        return read_winners(str(path)) if has_content else []
