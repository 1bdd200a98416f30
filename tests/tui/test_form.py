from prunelab_tui.form import Form


def test_the_slider_prunes_no_model_that_is_only_to_be_quantised():
    form = Form()
    form.load({"kind": "prune", "model": "a/b", "quantise": "Q4_0"})
    form.switch("study")
    form.switch("prune")
    assert form.spec().sparsity is None
    form.set("method", "wanda")
    assert form.spec().sparsity == form.cursor
