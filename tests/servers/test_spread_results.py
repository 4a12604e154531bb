"""The table of a sweep that ran on several servers."""

from bed.servers import in_every_layout

POINT = """
    import os, sys
    os.makedirs(sys.argv[1])
    with open(f"{sys.argv[1]}/m.csv", "w") as file:
        print(f"step,loss\\n1,{sys.argv[3]}\\n2,1e300\\n3,9", file=file)
    print("acc: 9 (8)")
"""
SWEEP = """
    command = "point.py runs/{name}"
    metrics = ["min:loss", "max:loss", "acc"]
    metrics_from = "runs/{name}"
    [repeat]
    seed = [1, 2, 3]
"""


@in_every_layout
def test_means_curves_and_files_across_servers(me, servers):
    me.write("point.py", POINT)
    closing = me.run("sweep", me.write("s.toml", SWEEP), "--host", "s1,s2,s3", "--wait")
    assert closing.stdout.split() == "n min:loss max:loss acc 3 2.0 ± 1.0 - -".split()
    assert closing.stderr.count("acc: 9 (8)") == 1
    answer = me.json("results", "s", "--mean_over", "seed", "--from", "runs/{name}/m.csv")
    assert len({point["code"] for point in answer["points"]}) == 1
    (group,) = answer["groups"]
    assert (len(group["jobs"]), group["metrics"]["min:loss"]) == (3, {"mean": 2, "std": 1, "n": 3})
    assert "+ seed=3" in me.run("results", "s", "--plot").stdout
