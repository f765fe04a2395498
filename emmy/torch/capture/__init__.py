"""How `accelerate` puts a transformers model's whole forward pass on the graph compiler, with its cache.

Dynamo takes seconds for each layer. So the pass runs once on fake tensors (`recorder`), its calls are lowered
(`lowering`), and a `watch` on the model stands in for Dynamo's guards. `forward` is the way in.
"""
