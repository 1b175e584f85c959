"""Programs from a grammar of real usage still run after every offered fix. bench/fixed_programs.py tries many more."""

from rewrites.programs.checking import Checker, fix_ids, report
from rewrites.programs.projects import project

PROGRAMS = 200


def test_no_fix_breaks_a_program(tmp_path):
    checker = Checker(tmp_path)
    reports = []
    for seed in range(PROGRAMS):
        made = project(seed)
        if faults := checker.faults_of(made):
            reports.append(report(seed, made, faults))
    print(*(f"{count:4} {name}" for name, count in checker.applied.most_common()), sep="\n")

    assert not reports, f"{len(reports)} programs fail. The first:\n{reports[0]}"
    assert [name for name in (*fix_ids(), "--fix", "--fix --unsafe-fixes") if not checker.applied[name]] == []
    assert checker.runs[True] > 0.7 * checker.runs.total()
