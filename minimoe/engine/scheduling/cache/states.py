"""Recurrent states: one for each running request, and the rest as snapshots for prefix hits.

A state sums up all of its tokens, so a hit can end only where a copy was saved. Copies are large, and
are made at a lease's landmarks and at the last possible length of an answer.
"""

from collections.abc import Sequence

from minimoe.engine.scheduling.cache.lease import Lease
from minimoe.engine.scheduling.cache.pool import Pool
from minimoe.engine.scheduling.step import Step


class States:
    def __init__(self, total: int, hit_size: int, saves: bool) -> None:
        self.pool = Pool(total)
        self._hit_size = hit_size
        self._saves = saves
        self.saves_answers = True  # or else a scheduler that knows better when

    def last_saved(self, lease: Lease, length: int) -> int:
        """The longest prefix, up to `length` tokens, that has a snapshot."""
        while length and lease.digest(length) not in self.pool.indexes[0]:
            length -= self._hit_size
        return length

    def open(self, lease: Lease, hit: int) -> bool:
        """Give a lease its state, and hold the snapshot that it starts from. Or fail, and take nothing."""
        pool = self.pool
        snapshot = [pool.indexes[0][lease.digest(hit)]] if hit else []
        if pool.free <= len(snapshot) - pool.count_held(snapshot):
            return False
        pool.hold(snapshot)
        [lease.state] = pool.take(1)
        lease.source = snapshot[0] if hit else lease.state
        return True

    def assign(self, step: Step, leases: Sequence[Lease]) -> None:
        """Name the states that a step's rows read and write. A snapshot with no room is not made."""
        step.state_sources = [lease.source for lease in leases]
        step.state_targets = [lease.state for lease in leases]
        if not self._saves:
            return
        decoding = sum(step.counts) - len(step.tokens)
        end = decoding
        for row in range(decoding, len(leases)):
            length = step.lengths[row]
            end += step.counts[row]
            for landmark in leases[row].landmarks:
                if length - step.counts[row] < landmark <= length and self.pool.free:
                    self.save(step, end - 1 - (length - landmark), leases[row], landmark)
        # With less room, the answers' snapshots would evict all others.
        if self.saves_answers and self.pool.free > decoding:
            for row in range(decoding):
                if step.lengths[row] % self._hit_size == 0:
                    self.save(step, row, leases[row], step.lengths[row])

    def advance(self, lease: Lease, computed: int) -> None:
        """Publish the snapshots up to `computed` tokens. One within an answer replaces the last."""
        later = [entry for entry in lease.saving if entry[0] > computed]
        lease.saving = [entry for entry in lease.saving if entry[0] <= computed]
        for length, state in lease.saving:
            digest = lease.digest(length)
            if length not in lease.landmarks:
                self.pool.forget(0, [lease.latest])
                lease.latest = digest
            self.pool.publish(0, [digest], [state])
        self._drop_snapshots(lease)
        lease.saving = later

    def close(self, lease: Lease) -> None:
        self._drop_snapshots(lease)
        self.pool.drop([lease.state])

    def save(self, step: Step, token: int, lease: Lease, length: int) -> None:
        [state] = self.pool.take(1)
        lease.saving.append((length, state))
        step.snapshots.append((token, state))

    def _drop_snapshots(self, lease: Lease) -> None:
        self.pool.drop([state for _, state in reversed(lease.saving)])  # so that a prefix outlives the rest
        lease.saving = []
        if lease.source != lease.state:
            self.pool.drop([lease.source])
            lease.source = lease.state
