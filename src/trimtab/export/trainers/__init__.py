"""Writes a recipe as a job for verl, TRL, slime or Trinity-RFT. `commands/export_job.py` calls these modules in turn.

Each trainer has one module, which defines its `ExternalTrainer`. Importing them does not import torch.
"""
