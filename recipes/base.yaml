# The recipe ships in the package. `infctx new base` writes a whole copy to edit.
inherit: ../infctx/recipes/base.yaml
