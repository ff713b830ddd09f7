import pytest
from ml_collections import ConfigDict

from offrl.experiments.papers import consistency_exact, lspi, stitching


def test_exact_iql_runs_from_sarsa_to_the_optimum(tmp_path):
    rows = stitching.exact(ConfigDict({"expectiles": (0.5, 0.9, 0.9999)}), tmp_path)
    sarsa, half, high, highest, optimal = (row["start_value"] for row in rows)
    assert half == pytest.approx(sarsa)
    assert half < high < highest < optimal < 1.01 * highest
    assert (tmp_path / "stitching.png").is_file()


@pytest.mark.long
def test_deep_iql_finds_a_path_that_no_episode_took():
    config = stitching.get_config()
    config.update(expectiles=(0.9,), seeds=1)
    logged, learned, optimal = stitching.deep(config, None)
    assert logged["reached_goal"] == 0
    assert learned["policy_value"] == pytest.approx(optimal["policy_value"])


@pytest.mark.long
def test_radial_features_beat_polynomials_on_the_long_chain_walk(tmp_path):
    config = lspi.get_config()
    config.seeds = 2
    rows = [row for row in lspi.run(config, tmp_path) if row["states"] == 50 and row["evaluation"] == "fixed_point"]
    assert rows[1]["loss"] < 0.1 < rows[0]["loss"]
    assert (tmp_path / "lspi.png").is_file()


@pytest.mark.long
def test_the_exact_consistency_tables(tmp_path):
    config = ConfigDict({"seeds": 1})
    assert max(row["value_error"] for row in consistency_exact.action_gaps(config, tmp_path)) < 1e-9
    values = {
        row.get("replay", row["method"]): row["value"]
        for row in consistency_exact.delusion(config, tmp_path)
        if row["discount"] == row.get("epsilon", 1) == 1
    }
    assert values == pytest.approx({"none": 0.3, "uniform": 0.3, "balanced": 0.5, "pcvi": 0.5, "pcql": 0.5})
    assert {path.name for path in tmp_path.iterdir()} == {"action_gaps.png", "delusion.png", ".offrl-outputs.json"}
