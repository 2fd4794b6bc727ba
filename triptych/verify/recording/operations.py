"""What kind of thing an operation does, by its name in PyTorch, JAX, MLX or NumPy."""

from triptych.verify.recording.values import Kind

# These give the very same elements whenever they give as many.
REORDERING = frozenset(
    """T _reshape_alias _unsafe_view alias array asanyarray asarray ascontiguousarray
    broadcast_in_dim broadcast_to clone contiguous copy detach device_put expand expand_dims flatten
    flip lift_fresh mT moveaxis permute permute_dims ravel reshape rev roll squeeze stage
    stop_gradient swapaxes t transpose unflatten unsqueeze view view_as_complex
    view_as_real""".split()  # noqa: SIM905
)
# These can give the indices of the largest or smallest elements, as a router needs them.
PICKING = ("topk", "top_k", "sort", "argsort", "argpartition", "argmax", "argmin", "max", "min")
_NAMES: dict[Kind, str] = {
    "layout": """array_split as_strided cat chunk compress concat concatenate constant_pad_nd
        diagonal dynamic_slice dynamic_update_slice embedding gather getitem hsplit hstack im2col
        index index_copy index_put index_select narrow pad put_along_axis repeat repeat_interleave
        scatter select setitem slice slice_scatter slice_update sliding_window_view split
        split_with_sizes stack take take_along_axis tile unbind unfold unsafe_split unstack vstack
        written""",
    "choice": """abs absolute amax amin clamp clamp_min clip masked_fill max max_pool2d_with_indices
        maximum min minimum neg negative reduce_max reduce_min reduce_window_max relu select_n sort
        partition top_k topk tril triu where maximum.reduce minimum.reduce
        empty empty_like new_empty empty_strided""",
    "cast": "_to_copy astype convert_element_type",
    "sum": """add.reduce avg_pool2d cumsum linalg_vector_norm mean norm reduce_sum
        reduce_window_sum std sum var""",
    "product": """_grouped_mm addmm addmv baddbmm bmm conv1d conv2d conv3d conv_general_dilated
        convolution dot dot_general einsum gather_mm gather_qmm matmul mm mv quantized_matmul
        tensordot""",
}
_KINDS: dict[str, Kind] = dict.fromkeys(REORDERING, "layout")
_KINDS |= {name: kind for kind, names in _NAMES.items() for name in names.split()}


def kind_of(operation: str) -> Kind:
    return _KINDS.get(operation, "arithmetic")
