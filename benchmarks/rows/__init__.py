"""What is timed: each row is some data, ckptbuild's ways to do a job on it, and the peers' ways."""

from rows import choosing, formats, gpu, means, merges, rebuilds, stores


def by_data(*subjects):
    """Rows that share their data are next to each other, so that it is generated once."""
    groups = {}
    for subject in subjects:
        for row in subject:
            groups.setdefault(row.data, []).append(row)
    return [row for group in groups.values() for row in group]


def rows(with_gpu):
    """The goals that are hardest to meet come first, and get the most time."""
    first = [means.near_the_floor(), means.awkward_shapes(), rebuilds.at_scale(), merges.rows(), means.beyond_memory()]
    rest = [means.rows(), choosing.rows(), rebuilds.rows(), formats.rows(), stores.rows()]
    rest = [row._replace(patience=3) for row in by_data(*rest)]
    return [*by_data(*first), *rest, *(gpu.rows() if with_gpu else ())]
