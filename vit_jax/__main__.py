from vit_jax.cli import run_program

run_program()
