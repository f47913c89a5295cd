# The recipe ships in the package. `infctx new state-tuning` writes a whole copy to edit.
inherit: ../infctx/recipes/state-tuning.yaml
