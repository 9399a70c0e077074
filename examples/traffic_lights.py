"""The reward for traffic_lights.yaml. Run this file first, to draw the images and write the rows."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent / "runs" / "traffic_lights_data"
PROMPT = "What color is the signal? Answer with one word."
LAMPS = {"red": (235, 30, 30), "yellow": (250, 200, 20), "green": (30, 200, 70)}


def names_the_lamp(completion: str, answer: str) -> float:
    return float(completion.strip(" .").lower() == answer)


def draw(answer: str, rng: random.Random) -> Image.Image:
    """Draw a traffic light with one lamp lit. Its size, its position and the color of the sky are random."""
    sky = (rng.randint(120, 220), rng.randint(160, 230), rng.randint(200, 255))
    image = Image.new("RGB", (256, 256), sky)
    pen, side = ImageDraw.Draw(image), rng.randint(40, 70)
    left, top = rng.randint(5, 250 - side), rng.randint(5, 235 - 3 * side)
    pen.line([(left + side // 2, top), (left + side // 2, 256)], fill="gray", width=side // 6)
    pen.rounded_rectangle([left, top, left + side, top + 3 * side], radius=side // 5, fill=(25, 25, 25))
    for place, (name, color) in enumerate(LAMPS.items()):
        center = (left + side / 2, top + (place + 0.5) * side)
        pen.circle(center, 0.38 * side, fill=color if name == answer else (70, 70, 70))
    return image


def write(name: str, count: int) -> None:
    rng, rows = random.Random(name), []
    for number in range(count):
        answer, path = list(LAMPS)[number % len(LAMPS)], f"{name}-{number}.png"
        draw(answer, rng).save(FOLDER / path)
        rows.append({"prompt": PROMPT, "image": path, "answer": answer})
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    write("train", 24)
    write("eval", 30)
    print(f"Wrote the images and rows to {FOLDER}")
