import torch

import fmkernels as fm
from examples import action_policy


def test_example_policy_reaches_the_goal_on_both_sides_of_the_obstacle():
    policy = action_policy.ActionPolicy(width=32, depth=1)
    action_policy.train_policy(policy, steps=300, device="cpu", batch_size=16)
    goals = torch.tensor([1.0, 0.0]).expand(64, 1, 2)
    waypoints = fm.GraphSampler(policy, steps=10)(
        torch.randn(64, 16, 2), model_kwargs={"observations": goals}
    )
    assert (waypoints[:, -1] - goals[:, 0]).norm(dim=-1).median() < 0.35
    assert 0.2 < (waypoints[:, 8, 1] > 0).float().mean() < 0.8
