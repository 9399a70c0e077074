"""The planner chooses the fastest execution settings that fit in memory, without loading a weight.

`plan.make_plan` is the entry point. A plan is made in these steps:

1. `workload.py` turns the recipe and its rows into worst-case sequence lengths and batch shapes.
2. `layout_search.py` ranks the ways to spread the run over devices (data, sequence and tensor parallelism, FSDP).
3. For the best layouts, `batch_search.py` chooses the micro-batch size, checkpointing, offloading and KV cache size.
4. `prediction.py` prices each candidate. `trace/` measures its tensors in a dry run on fake tensors, `memory/` adds
   them up with the overheads of each phase, and `roofline.py` estimates its time.
5. `explain.py` says why the plan is what it is. If nothing fits, `suggestions.py` finds overrides that would.

`presets.py` uses all of this to size a new recipe for `trimtab init`.
"""
