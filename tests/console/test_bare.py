"""Bare GPUs are booked in the form, and their page names them and plots their use."""

from playwright.sync_api import expect

from tests.support.waiting import until


def test_bare_gpus_are_booked_named_and_plotted(console, server, tenant):
    console.sign_in(tenant.key).press("New booking")
    console.page.get_by_label("Kind").select_option("bare")
    expect(console.page.get_by_role("dialog")).to_contain_text("1 GPU on 1 node. Your processes must stop within")
    console.submit("Book")
    expect(console.card("GPUs")).to_contain_text("They are yours now.")
    expect(console.card("GPUs")).to_contain_text("CUDA_VISIBLE_DEVICES=gpu-b")

    (booking,) = server.api.get("/api/v1/bookings", params={"live": True}).json()["data"]
    assert (booking["kind"], booking["model"]) == ("bare", None)
    server.api.delete(address := f"/api/v1/bookings/{booking['id']}").raise_for_status()
    until(lambda: server.api.get(f"{address}/statement").json()["gpu_use"])
    console.page.reload()
    expect(console.card("GPU memory").get_by_role("img", name="GiB in use")).to_be_visible()
    expect(console.card("GPU use")).to_contain_text("Its GPUs do not report it.")
