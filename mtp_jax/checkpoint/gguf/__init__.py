"""GGUF, the file format of llama.cpp. Elsewhere, the path of such a file stands for a folder.

    names.py      which files of a folder or a hub repository make up a model
    reader.py     a model's metadata, and where its tensors are
    config.py     the `config.json` that the metadata stands for
    tokenizer.py  the same for the tokenizer's files and `generation_config.json`
    tensors.py    the tensors under a checkpoint's names, with the converter's changes undone
    settings.py   those settings by the names of their files
    writer.py     writing a trained MTP head

Only `names` may be imported at start-up, because the others import the `gguf` package.
"""
