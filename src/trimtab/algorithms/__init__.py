"""The algorithms, which turn a batch into optimizer updates. `recipe/algorithm_specs.py` maps names to these classes.

on_policy.py   The update that grpo.py, ppo.py and distillation.py share. They differ in their advantages.
supervised.py  SFT and DPO.
losses.py      The losses, and `loss_normalization_weights`, which is where every loss is normalized.
advantages.py  Group-relative advantages and GAE.
kl.py          KL estimators, and the adaptive KL controller.
base.py        Checkpointed state, and the guard against gradients that are not finite.
"""
