"""The formats that an engine defines for a model, written and read without the library, by that engine's rules.

Rows are the planes "data" and "scale", wherever a page puts those.
"""

import torch

from harness.formats import E2M1, E4M3, E8M0, as_bytes, blocks_of, encode_e4m3, floats_of, look_up

BLOCKS = {"fp8_ds_v4": 64, "fp8_ds_v41": 32, "fp8_index": 128, "mxfp4_index": 32}
BLOCKS |= dict.fromkeys(("nvfp4_ds_v41", "nvfp4_ds_mla", "mxfp4_block16"), 16)
CODED_WIDTHS = {"fp8_ds_v4": 448, "nvfp4_ds_mla": 512}  # the rest of a row has no block scales


def _e8m0_above(ratios, least):
    """The byte of the least power of two that is no smaller."""
    mantissas, exponents = ratios.clamp(min=2.0**least).frexp()
    return (exponents - (mantissas == 0.5).int() + 127).to(torch.uint8)


def _e2m1_pairs(scaled, ties_away=False):
    size, codes = scaled.abs(), (scaled < 0 if ties_away else scaled.signbit()).to(torch.uint8) << 3
    for code in range(7):
        midpoint = (E2M1[code] + E2M1[code + 1]).item() / 2
        codes += size >= midpoint if code % 2 or ties_away else size > midpoint
    return codes[..., 0::2] | codes[..., 1::2] << 4


def encode(rows, format):
    """For finite float32 rows."""
    coded = CODED_WIDTHS.get(format, rows.shape[1])
    blocks, rest = blocks_of(rows[:, :coded], BLOCKS[format]), rows[:, coded:]
    largest = blocks.abs().amax(-1)
    if format.startswith("fp8"):
        scales = _e8m0_above(largest.clamp(min=1e-4).double() / 448, -126)
        codes = encode_e4m3(blocks, look_up(E8M0, scales)[..., None])
    elif format.startswith("mxfp4"):
        is_sglangs = format == "mxfp4_block16"
        scales = _e8m0_above(largest.double() / 6, -33 if is_sglangs else -126)
        codes = _e2m1_pairs(blocks / look_up(E8M0, scales)[..., None], ties_away=is_sglangs)
    else:
        scales = encode_e4m3((largest * (1 / 6)).clamp(min=2.0**-9), 1.0)
        divisors = look_up(E4M3, scales)[..., None]
        codes = _e2m1_pairs(blocks / divisors if format == "nvfp4_ds_v41" else blocks * divisors.reciprocal())

    data = codes.flatten(1)
    if format == "fp8_ds_v4":
        data, scales = torch.cat([data, as_bytes(rest.bfloat16())], 1), torch.nn.functional.pad(scales, (0, 1))
    elif format == "nvfp4_ds_mla":
        data, scales = torch.cat([data, encode_e4m3(rest, 1.0)], 1), scales.unflatten(1, (8, 4)).mT.flatten(1)
    elif format == "fp8_index":
        scales = as_bytes(look_up(E8M0, scales))
    return {"data": data, "scale": scales}


def decode(planes, format):
    data, scales = planes["data"], planes["scale"]
    if "rope" in planes:
        data = torch.cat([data, planes["rope"]], 1)
    rest = torch.empty(len(data), 0, device=data.device)
    if format == "fp8_ds_v4":
        data, rest, scales = data[:, :448], floats_of(data[:, 448:], torch.bfloat16), scales[:, :7]
    elif format == "nvfp4_ds_mla":
        data, rest, scales = data[:, :256], look_up(E4M3, data[:, 256:]), scales.unflatten(1, (4, 8)).mT.flatten(1)

    is_fp8 = format.startswith("fp8")
    values = look_up(E4M3, data) if is_fp8 else look_up(E2M1, torch.stack([data & 15, data >> 4], -1).flatten(1))
    if format == "fp8_index":
        factors = floats_of(scales, torch.float32)
    else:
        factors = look_up(E4M3 if format.startswith("nvfp4") else E8M0, scales)
    return torch.cat([(blocks_of(values, BLOCKS[format]) * factors[..., None]).flatten(1), rest], 1)
