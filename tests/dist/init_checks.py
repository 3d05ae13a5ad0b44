"""`init`, `shutdown` and process sets, which all adapters share. Runs on four ranks."""

import numpy as np
import pytest
from mpi4py import MPI

import hpsearch.dist as hvd

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


def total(process_set=hvd.global_process_set):
    return hvd.allreduce(np.array(10**RANK), op=hvd.Sum, process_set=process_set)


def check_before_init():
    assert not hvd.is_initialized() and hvd.global_process_set.ranks is None
    with pytest.raises(ValueError, match=r"hvd\.init\(\)"):
        hvd.rank()
    hvd.shutdown()


def check_queries_and_init_again():
    for _ in range(3):
        hvd.init()
        hvd.init()
        assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (RANK, 4, RANK, 4)
        assert (hvd.cross_rank(), hvd.cross_size(), hvd.is_homogeneous()) == (0, 1, True)
        assert hvd.mpi_built() and hvd.mpi_enabled() and hvd.mpi_threads_supported()
        assert not any(f() for f in (hvd.gloo_built, hvd.gloo_enabled, hvd.ddl_built, hvd.ccl_built))
        everyone = hvd.global_process_set
        assert (everyone.process_set_id, everyone.ranks, everyone.rank()) == (0, [0, 1, 2, 3], RANK)
        assert MPI.Comm.Compare(everyone.mpi_comm, WORLD) in (MPI.IDENT, MPI.CONGRUENT)
        assert total() == 1111
        hvd.shutdown()
        assert not hvd.is_initialized() and not MPI.Is_finalized()


def check_init_on_a_communicator():
    hvd.init(WORLD.Split(RANK % 2, -RANK))
    assert (hvd.rank(), hvd.size(), total()) == (1 - RANK // 2, 2, (101, 1010)[RANK % 2])
    hvd.shutdown()


def check_init_on_a_list_of_ranks():
    if RANK in (1, 3):
        hvd.init([3, 1])
        assert (hvd.rank(), total()) == (RANK == 1, 1010)
        hvd.shutdown()
    else:
        with pytest.raises(ValueError, match=f"Rank {RANK} is not in"):
            hvd.init([3, 1])


def check_static_sets_are_numbered_in_order():
    sets = [hvd.ProcessSet([3, 0]), hvd.ProcessSet([2, 1, 3])]
    assert sets[0].process_set_id is None
    hvd.init(process_sets=sets)
    assert [(each.process_set_id, each.ranks, each.size()) for each in sets] == [
        (1, [0, 3], 2),
        (2, [1, 2, 3], 3),
    ]
    assert sets[0].rank() == [0, -1, -1, 1][RANK]
    for each, expected in zip(sets, (1001, 1110), strict=True):
        if each.included():
            assert total(each) == expected
            assert hvd.broadcast_object(RANK, 3, process_set=each) == 3
        else:
            with pytest.raises(ValueError, match="is not in"):
                total(each)
    hvd.shutdown()
    assert sets[0].process_set_id is None


def check_the_halves_of_one_split_give_two_sets():
    half, other = hvd.ProcessSet(WORLD.Split(RANK % 2)), hvd.ProcessSet([0, 1])
    hvd.init(process_sets=[half, other])
    assert (half.process_set_id, half.ranks) == (1 + RANK % 2, [RANK % 2, RANK % 2 + 2])
    assert (total(half), other.process_set_id) == ((101, 1010)[RANK % 2], 3)
    hvd.shutdown()


def check_duplicates_raise_and_a_correct_init_works():
    half = WORLD.Split(RANK % 2)
    for members in ([0, 1], [1, 0]), (half, half.Dup()), ([3, 2, 1, 0],), (WORLD.Dup(),), (half, [0, 2]):
        with pytest.raises(ValueError, match="already"):
            hvd.init(process_sets=list(map(hvd.ProcessSet, members)))
        assert not hvd.is_initialized()
    hvd.init(process_sets=[correct := hvd.ProcessSet([0, 1])])
    assert (correct.process_set_id, total()) == (1, 1111)
    hvd.shutdown()


def check_dynamic_sets():
    hvd.init(process_sets="dynamic")
    first, second = hvd.add_process_set([0, 1]), hvd.add_process_set(hvd.ProcessSet([1, 2]))
    for wrong in [1, 0], [], [0, 0], [4]:
        with pytest.raises(ValueError, match="process set"):
            hvd.add_process_set(wrong)
    assert hvd.remove_process_set(first) and not hvd.remove_process_set(first)
    assert not hvd.remove_process_set(hvd.global_process_set)
    with pytest.raises(ValueError, match="not registered"):
        total(first)
    again = hvd.add_process_set([0, 1])
    assert first.process_set_id is None
    for each, expected in (second, 110), (again, 11):
        assert not each.included() or total(each) == expected
    with pytest.raises(hvd.HorovodInternalError, match="add_process_set"):
        hvd.add_process_set([RANK])
    hvd.shutdown()
