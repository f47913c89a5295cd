# The recipe ships in the package. `infctx new pretrain` writes a whole copy to edit.
inherit: ../infctx/recipes/pretrain.yaml
