# The recipe ships in the package. `infctx new multi-node` writes a whole copy to edit.
inherit: ../infctx/recipes/multi-node.yaml
