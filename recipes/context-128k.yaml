# The recipe ships in the package. `infctx new context-128k` writes a whole copy to edit.
inherit: ../infctx/recipes/context-128k.yaml
