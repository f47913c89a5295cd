# The recipe ships in the package. `infctx new chat` writes a whole copy to edit.
inherit: ../infctx/recipes/chat.yaml
