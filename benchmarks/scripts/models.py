"""16 actors, or 16 processes of a pool, that each hold a scikit-learn model."""

from on import runtime
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier


class Model:
    def __init__(self, seed):
        self.x, y = make_classification(500, random_state=seed)
        self.forest = RandomForestClassifier(20, random_state=seed).fit(self.x, y)

    def predict(self, batch):
        return int(self.forest.predict(self.x[batch::10]).sum())


def serve(seed):
    model = Model(seed)
    return sum(model.predict(batch) for batch in range(10))


if __name__ == "__main__" and hasattr(runtime, "api"):
    runtime.start()
    actor = runtime.api.remote(Model)
    models = [actor.remote(seed) for seed in range(16)]
    print(sum(runtime.api.get([m.predict.remote(batch) for batch in range(10) for m in models])))
elif __name__ == "__main__":
    print(sum(runtime.each(serve, range(16), workers=16)))
