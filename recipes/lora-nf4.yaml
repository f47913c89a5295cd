# The recipe ships in the package. `infctx new lora-nf4` writes a whole copy to edit.
inherit: ../infctx/recipes/lora-nf4.yaml
