"""Turns a Spec into a call: shuffled pages, NaN in every unused byte, garbage in spare table entries."""

import collections
import functools

import numpy as np
import torch

import latentkv as lkv
from harness import formats, inputs, reference
from harness.checker import check_result, ranges
from harness.formats import upload
from harness.memory import Guarded, filled_workspace, make_pool
from harness.spec import FP8_TYPES

SPARE_PAGES = 3


def positions_within(counts):
    """For runs of these lengths laid end to end: each element's run, and its place in it."""
    counts = np.asarray(counts, np.int64)
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - starts_of(counts)[runs]


def starts_of(counts):
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


class Case:
    """One decode call. `rows` and `q`, shaped as `draw_inputs` gives them, replace the random ones."""

    function = "decode"

    def __init__(self, spec, device, rows=None, q=None, scale=None, q_scale=None):
        spec.skip_unless_valid_on(device)
        self.spec, self.device = spec, device
        self.random = spec.inputs in inputs.RANDOM and rows is None and q is None
        if rows is None or q is None:
            drawn = inputs.draw_inputs(spec, device)
            rows, q = (own if given is None else given for own, given in zip(drawn, (rows, q), strict=True))
        self.arguments = {"sm_scale": spec.sm_scale}
        self._place_rows(rows.to(device), scale)
        self._place_queries(q.to(device), q_scale)
        self._choose_options()
        if spec.window:
            self._free_what_the_window_has_left()
        self.out = Guarded(self.shape, spec.latent_dim, formats.DTYPES[spec.out_type], device, spec.out_layout)
        self.lse = Guarded(self.shape, None, torch.float32, device, spec.out_layout)

    def indices(self, values):
        return upload(np.array(values, f"int{self.spec.index_bits}"), self.device)

    def _place_rows(self, rows, scale):
        spec = self.spec
        used = -(-np.array(spec.lengths, np.int64) // spec.page_size)
        spare = spec.spare_entries if spec.seq_lens else 0
        spans = np.full_like(used, used.max(initial=0) + spare) if spec.addressing == "table" else used + spare
        request, place = positions_within(used)
        if spec.addressing == "indptr":
            pages, indptr = spec.first_page + spans.sum() + SPARE_PAGES, spec.first_page + 1 + starts_of(spans)
            chosen = indptr[request] + place
        else:
            pages, indptr = spec.first_page + used.sum() + SPARE_PAGES, starts_of(spans)
            order = spec.first_page + np.random.default_rng(spec.placement).permutation(pages - spec.first_page)
            chosen = order[np.where(place < spec.shared_pages, place, np.arange(len(place)))]
            far = 2 ** (spec.index_bits - 1)
            table = np.resize(np.array([-1, far - 1, order[-1], pages, -far], np.int64), indptr[-1])
            table[indptr[request] + place] = chosen

        if spec.addressing == "table":
            self.arguments["block_table"] = self.indices(table.reshape(len(used), used.max(initial=0) + spare))
        else:
            self.arguments["kv_indptr"] = self.indices(indptr)
        if spec.addressing == "indices":
            self.arguments["kv_indices"] = self.indices(table)
        if spec.seq_lens:
            self.arguments["seq_lens"] = self.indices(spec.lengths)

        request, position = positions_within(spec.lengths)
        page = chosen[starts_of(used)[request] + position // spec.page_size]
        self.slots = upload(page * spec.page_size + position % spec.page_size, self.device)
        self.lengths, self.starts = spec.lengths, starts_of(spec.lengths)
        if spec.format in FP8_TYPES and scale is None:
            scale = formats.fp8_scale_of(rows, spec.format)
        self.pool = make_pool(spec, int(pages), self.device, scale)
        self.planes = self.pool.encode(rows)
        self.pool.write(self.slots, self.planes)

    def _place_queries(self, q, q_scale):
        spec, dtype = self.spec, formats.DTYPES[self.spec.query_type]
        if spec.query_type in FP8_TYPES:
            q_scale = q_scale or formats.fp8_scale_of(q, spec.query_type)
            q = formats.encode_e4m3(q, q_scale, spec.query_type).view(dtype)
            self.arguments["q_scale"] = torch.tensor([q_scale], device=self.device) if spec.scale_tensors else q_scale
        q = q.to(dtype)
        self.q_values = q.float().double() * (q_scale or 1)
        flat = spec.ragged or spec.q_layout == "flat"
        self.shape = q.shape[:2] if flat else (len(spec.lengths), spec.q_len, spec.heads)
        q = q.view(*self.shape, spec.width)

        def placed(values, layout):
            tensor = Guarded(self.shape, values.shape[-1], dtype, self.device, layout).tensor.copy_(values)
            if spec.padding:
                tensor.view(torch.uint8)[-spec.padding :] = formats.nan_byte(spec.query_type)
            return tensor

        parts = (spec.latent_dim, spec.rope_dim)
        if spec.q_layout == "pair":
            self.q = tuple(map(placed, q.split(parts, -1), ("head_major", "wide")))
        elif spec.q_layout == "sliced_pair":
            self.q = placed(q, "packed").split(parts, -1)
        else:
            self.q = placed(q, spec.q_layout)
        self.owners = positions_within((*spec.q_lens, spec.padding))[0]

    def _choose_options(self):
        spec, random = self.spec, np.random.default_rng(self.spec.seed)
        if spec.ragged:
            self.arguments |= {"qo_indptr": self.indices(starts_of(spec.q_lens)), "max_q_len": spec.max_q_len}
        if spec.mask == "none":
            self.arguments["causal"] = False
        if spec.mask == "visible":
            lengths = np.array((*spec.lengths, 0), np.int64)[self.owners]
            # A sixth of the tokens see nothing, and a sixth see all.
            self.visible = (random.uniform(-0.25, 1.25, len(lengths)).clip(0, 1) * lengths).round().astype(np.int64)
            self.arguments["visible"] = self.indices(self.visible.reshape(self.shape[:-1]))
        if spec.sink:
            self.arguments["sink"] = upload(random.normal(3, 3, spec.heads).astype(np.float32), self.device)
        if spec.batch_invariant:
            self.arguments["batch_invariant"] = True

    def _free_what_the_window_has_left(self):
        spec = self.spec
        self.arguments["window"] = spec.window
        for request, limits in enumerate(np.split(self.limits(), starts_of(spec.q_lens)[1:])[:-1]):
            left = (limits[limits > 0] - spec.window).min(initial=self.lengths[request]).clip(0)
            self.pool.write(self.slots_of(request)[:left], dict.fromkeys(self.planes, formats.nan_byte(spec.format)))
            if "block_table" in self.arguments:
                self.arguments["block_table"][request, : left // spec.page_size] = 2**31 - 1

    def limits(self):
        """How many rows each query token sees, before any window."""
        spec = self.spec
        if spec.mask == "visible":
            return self.visible
        request, place = positions_within(spec.q_lens)
        hidden = (np.array(spec.q_lens, np.int64)[request] - 1 - place) * (spec.mask == "causal")
        return np.pad((np.array(self.lengths, np.int64)[request] - hidden).clip(0), (0, spec.padding))

    def slots_of(self, request):
        return self.slots[self.starts[request] : self.starts[request] + self.lengths[request]]

    def set_lengths(self, lengths):
        """Shortens the requests in place, and poisons the tokens that they lose."""
        self.lengths = tuple(lengths)
        request, position = positions_within(lengths)
        live = upload(self.starts[request] + position, self.device)
        self.arguments["seq_lens"].copy_(self.indices(lengths))
        self.pool.poison()
        self.pool.write(self.slots[live], {name: plane[live] for name, plane in self.planes.items()})

    def expected(self):
        """Float64 attention over what the cache's bytes hold now. Requests of one shape are computed together."""
        spec, device = self.spec, self.device
        result = reference.nothing_attended(len(self.q_values), spec.heads, spec.latent_dim, device)
        groups = collections.defaultdict(list)
        for request, shape in enumerate(zip(self.lengths, spec.q_lens, strict=True)):
            groups[shape].append(request)
        values, first_tokens, limits = self.pool.unscaled_at(self.slots), starts_of(spec.q_lens), self.limits()
        for (length, count), requests in groups.items():
            tokens = first_tokens[requests, None] + np.arange(count)
            ages = limits[tokens][..., None] - np.arange(length)
            seen = upload((ages > 0) & (ages <= (spec.window or length)), device)
            rows = values[upload(self.starts[requests, None] + np.arange(length), device)]
            if spec.window:
                rows = rows.masked_fill((seen.any(1).cumsum(-1) == 0)[..., None], 0)
            tokens = upload(tokens, device)
            for whole, piece in zip(result, self._attend(self.q_values[tokens], rows, seen), strict=True):
                whole[tokens] = piece
        return result

    def _attend(self, q, unscaled_rows, seen):
        spec, sink = self.spec, self.arguments.get("sink")
        return reference.attend(q, unscaled_rows, seen, spec.sm_scale, spec.latent_dim, sink, self.pool.scale)

    def explain(self):
        return lkv.explain(self.q, self.pool.cache, **self.arguments)

    def workspace_size(self):
        return lkv.workspace_size(self.q, self.pool.cache, **self.arguments)

    @functools.cached_property
    def workspace(self):
        return filled_workspace(self.workspace_size(), self.device)

    def call(self, **changes):
        """The call as a user would write it: the library provides the outputs and the workspace."""
        arguments = {"q": self.q, "cache": self.pool.cache} | self.arguments | changes
        return getattr(lkv, self.function)(arguments.pop("q"), arguments.pop("cache"), **arguments)

    def launch(self, **changes):
        """The call into the case's own outputs, with a dirty workspace. It doesn't wait."""
        if "workspace" not in changes:
            changes["workspace"] = self.workspace
        self.call(**{"out": self.out.tensor, "lse": self.lse.tensor} | changes)

    def poison_outputs(self):
        self.out.poison()
        self.lse.poison()

    def result(self):
        """Copies of out [tokens, heads, R] and lse [tokens, heads]."""
        return self.out.tensor.flatten(0, -3).clone(), self.lse.tensor.flatten(0, -2).clone()

    def run(self, **changes):
        self.poison_outputs()
        self.launch(**changes)
        return self.result()

    def check(self, out, lse=None, ignore=()):
        def label(request):
            if request >= len(self.lengths):
                return " (padding)"
            return f" (length {self.lengths[request]}, q_len {self.spec.q_lens[request]})"

        def context():
            changed = f" at lengths {self.lengths[:16]}" if self.lengths != self.spec.lengths else ""
            return f"{self.spec}{changed} on {self.explain().kernel}"

        out, lse = out.flatten(0, -3), None if lse is None else lse.flatten(0, -2)
        check_result(
            out, lse, self.expected(), self.owners, random=self.random, ignore=ignore, label=label, context=context
        )
        self.check_guards()

    def check_guards(self):
        for name, guarded in (("out", self.out), ("lse", self.lse)):
            if stray := guarded.stray_writes():
                raise AssertionError(f"bytes {ranges(stray)} from {name}'s start were written: {self.spec}")

    def verify(self, **changes):
        result = self.run(**changes)
        self.check(*result)
        return result


def verify(spec, device):
    return Case(spec, device).verify()
