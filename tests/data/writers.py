"""Write {image name: captions} in each retrieval format. Each writer returns the spec that reads it back."""

import csv
import json
import tarfile
from io import BytesIO
from pathlib import Path

from PIL import Image
from xxhash import xxh32_digest


def write_photos(folder, names, size=(40, 30)):
    """Each photo's colour follows from its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, tuple(xxh32_digest(name.encode())[:3])).save(folder / name, "JPEG")


def write_text(path, text):
    path.write_bytes(text.encode())
    return path


def write_json(path, content):
    return write_text(path, json.dumps(content, ensure_ascii=False))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, BytesIO(content))
    return path


def pairs(captions):
    return [(name, text) for name, texts in captions.items() for text in texts]


def numbered(captions):
    return [(name, number, text) for name, texts in captions.items() for number, text in enumerate(texts)]


def labels_json(folder, captions):
    write_json(folder / "labels.json", {"samples": [{"image": k, "captions": v} for k, v in captions.items()]})
    return folder


def albef(folder, captions):
    return write_json(folder / "test.json", [{"image": k, "caption": v} for k, v in reversed(captions.items())])


def albef_training(folder, captions):
    return write_json(folder / "train.json", [{"image": k, "caption": v, "image_id": 1} for k, v in pairs(captions)])


def karpathy(folder, captions):
    images = [
        {
            "filepath": str(Path(name).parent),
            "filename": Path(name).name,
            "imgid": 0,
            "split": "test",
            "sentences": [{"raw": text, "tokens": ["other"]} for text in texts],
        }
        for name, texts in captions.items()
    ]
    other = {"filename": "absent.jpg", "split": "train", "sentences": [{"raw": "Another split."}]}
    return write_json(folder / "dataset_coco.json", {"images": [other, *images], "dataset": "coco"})


def coco(folder, captions):
    ids = {name: 100 - number for number, name in enumerate(captions)}
    images = [{"id": id_, "file_name": name} for name, id_ in ids.items()]
    annotations = [{"image_id": ids[name], "caption": text} for name, text in pairs(captions)]
    return write_json(folder / "captions_val2017.json", {"images": images, "annotations": annotations})


def flickr_results(folder, captions):
    rows = [f"{name}| {number}| {text}\n" for name, number, text in numbered(captions)]
    return write_text(folder / "results.csv", "image_name| comment_number| comment\n" + "".join(rows))


def flickr_token(folder, captions):
    rows = [f"{name}#{number}\t{text}\n" for name, number, text in numbered(captions)]
    return write_text(folder / "results.token", "".join(rows))


def flickr8k(folder, captions):
    return write_csv(folder / "captions.txt", [("image", "caption"), *pairs(captions)])


def open_clip_tsv(folder, captions):
    rows = [(text, folder / name) for name, text in pairs(captions)]
    return write_csv(folder / "val.csv", [("title", "filepath"), *rows], delimiter="\t")


def metadata_csv(folder, captions):
    write_csv(folder / "metadata.csv", [("file_name", "text"), *pairs(captions)])
    return folder


def metadata_jsonl(folder, captions):
    rows = [json.dumps({"file_name": name, "text": text}, ensure_ascii=False) for name, text in pairs(captions)]
    write_text(folder / "metadata.jsonl", "\n".join(rows))
    return folder


def pandas_lists(folder, captions):
    return write_csv(folder / "lists.csv", [("", "image", "captions"), *((0, *item) for item in captions.items())])


def text_beside(folder, captions):
    for name, texts in captions.items():
        write_text((folder / name).with_suffix(".txt"), "\n".join(texts) + "\n")
    return folder


def shards(folder, captions):
    for number, (name, texts) in enumerate(captions.items()):
        text = (str(Path(name).with_suffix(".txt")), "\n".join(texts).encode())
        write_tar(folder / f"shard-{number:03}.tar", [(name, (folder / name).read_bytes()), text])
    return folder / f"shard-{{000..{len(captions) - 1:03}}}.tar"


def python_pairs(folder, captions):
    return [(folder / name, text) for name, text in pairs(captions)]


def table(folder, captions):
    import datasets

    rows = [
        {"image": {"bytes": (folder / name).read_bytes(), "path": name}, "caption": text}
        for name, text in pairs(captions)
    ]
    return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())


def parquet(folder, captions):
    table(folder, captions).to_parquet(folder / "data.parquet")
    return folder / "data.parquet"


def hub_layout(folder, captions):
    table(folder, captions).to_parquet(folder / "repository/data/test-00000-of-00001.parquet")
    table(folder, captions).select([0]).to_parquet(folder / "repository/data/train-00000-of-00001.parquet")
    return f"hf:{folder / 'repository'}:test"


def saved_to_disk(folder, captions):
    table(folder, captions).save_to_disk(folder / "saved")
    return folder / "saved"


OUR_READERS = [
    *(labels_json, albef, albef_training, karpathy, coco, flickr_results, flickr_token, flickr8k, open_clip_tsv),
    *(metadata_csv, metadata_jsonl, pandas_lists, text_beside, shards, python_pairs),
]
THROUGH_DATASETS = [table, parquet, hub_layout, saved_to_disk]
