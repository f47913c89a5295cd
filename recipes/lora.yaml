# The recipe ships in the package. `infctx new lora` writes a whole copy to edit.
inherit: ../infctx/recipes/lora.yaml
