"""The platform engineer's page, followed with real kubectl and Helm. No image is built."""

from contextlib import closing

from tests.cluster.kubelet import Kubelet
from tests.cluster.proxy import Proxy
from tests.docs.pages import Page
from tests.docs.walk import Walk
from tests.support import ROOT

_S3_HOST = "minio.test:9000"


def prepare(walk, kubelet, minio, folder):
    """Gives the reader a cluster, a bucket and an image. It returns what stands in for `kubectl port-forward`."""

    def gateway():
        host, port = kubelet.address("rowsift-gateway.rowsift.svc:7340").split(":")
        return [(host, int(port))]

    keys = {name: value for name, value in minio.environment.items() if "ACCESS_KEY" in name}
    walk.environment |= keys | {"KUBECONFIG": str(kubelet.plane.kubeconfig), "KUBECACHEDIR": str(folder / "kubectl")}
    walk.replace(r"^image=.*", "image=rowsift")
    walk.replace(r"^bucket=.*", f"bucket={minio.new_store()}")
    walk.replace(r"^endpoint=.*", f"endpoint=http://{_S3_HOST}")
    walk.replace(r"^docker .*|^kubectl .* port-forward service/rowsift-gateway 7340:7340 &", "")
    forward = Proxy(gateway)
    walk.replace(r"localhost:7340", forward.address.replace("127.0.0.1", "localhost"))
    return forward


def test_a_platform_engineer_can_follow_the_guide(plane, minio, model, tmp_path):
    walk = Walk(Page(ROOT / "docs/guides/platform.md"), tmp_path)
    walk.supply("EleutherAI/pythia-70m", model)
    walk.replace(r"--timeout 20m", "--timeout 3m --set env.HF_HUB_OFFLINE=1,env.OMP_NUM_THREADS=1")
    (pods := tmp_path / "pods").mkdir()
    try:
        with (
            Kubelet(plane, "rowsift", pods, {_S3_HOST: ("127.0.0.1", minio.port)}) as kubelet,
            closing(prepare(walk, kubelet, minio, tmp_path)),
        ):
            printed = walk.follow()
    finally:
        plane.run("helm", "uninstall", "rowsift", "-n", "rowsift", check=False)
        plane.request("DELETE", "/api/v1/namespaces/rowsift/pods?gracePeriodSeconds=0")
    assert "Rowsift is ready." in printed
    assert "ROWSIFT_TARGET=grpcs://rowsift.example.org:7340" in printed
    assert "LoadBalancer" in printed.splitlines()[-1]
    assert not (tmp_path / "store").exists()
