from examples import curiosity, custom_encoder, extra_loss, lagrangian, policy_gradient, rnd, self_play, task_sequence


def test_the_policy_gradient_balances_the_pole():
    assert policy_gradient.main() > 150


def test_the_extra_loss_is_reported_and_ppo_still_learns():
    metrics = extra_loss.main(10_000)
    assert metrics["logit_penalty"] > 0
    assert metrics["eval_reward"] > 100


def test_the_custom_encoder_learns_and_loads():
    assert custom_encoder.main(10_000) > 100


def test_only_curiosity_finds_the_far_reward():
    assert curiosity.main() > 100
    assert curiosity.main(bonus_weight=0) == 0


def test_only_the_second_value_head_finds_the_far_reward():
    assert (rnd.main(), rnd.main(bonus_weight=0)) == (1, 0)


def test_only_the_multiplier_holds_the_cost_to_its_limit():
    held = lagrangian.main()
    assert 0.2 < held["cost"] < 0.3 and held["episode_reward"] > 4
    assert lagrangian.main(5000, multiplier_lr=0)["cost"] > 0.8


def test_self_play_beats_random_play():
    assert self_play.main(generations=3, steps=3000) > 0.3


def test_the_penalty_prevents_forgetting():
    assert min(task_sequence.main()) > 0.85
    assert task_sequence.main(penalty_weight=0)[0] < 0.7
