"""Training with optax and Orbax: a drafter for a frozen target model, or a model from scratch.

tuning.py          `mtp-jax train`, from the data file to the exported checkpoint
examples.py        tokenizes the data file
corpus.py          packs the examples into rows, and holds some out
teacher.py         adds the target model's hidden states to each row
trainer.py         the training loop, which saves and resumes
work_folder.py     the folder in which a run keeps what it needs to resume
students.py        what is trained: the MTP head, or a DFlash drafter
head_loss.py       the MTP head's loss
block_loss.py      a DFlash drafter's loss
backbone_loss.py   the target model's loss, with which the demo was trained
"""
