from concurrent.futures import ThreadPoolExecutor

from framework.checkpoints.directory import checkpoints_in, remove_checkpoint


def test_ranks_that_share_a_folder_can_prune_it_at_once(tmp_path):
    for step in range(300):
        (site := tmp_path / f"step-{step:06}/local").joinpath("model/templates").mkdir(parents=True)
        (site / "trainer.json").touch()

    def prune(_):
        while found := checkpoints_in(tmp_path)[:20]:
            for checkpoint in found:
                remove_checkpoint(checkpoint.path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(prune, range(4)))
    assert not any(tmp_path.iterdir())
