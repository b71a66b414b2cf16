"""Tune a scaler and a net on scikit-learn's digits, then score them on held-out rows."""

from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from netwrap import NeuralNetClassifier

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

net = NeuralNetClassifier(max_epochs=15, random_state=0)
pipeline = Pipeline([("scale", StandardScaler()), ("net", net)])
grid = {"net__lr": [1e-3, 1e-2], "net__module__hidden": [(64,), (256,)]}
search = GridSearchCV(pipeline, grid, cv=3, refit=False).fit(X_train, y_train)
print(f"Best of {len(search.cv_results_['params'])} candidates: {search.best_params_}\n")

pipeline.set_params(**search.best_params_, net__scoring="accuracy", net__verbose=1)
pipeline.fit(X_train, y_train)
print(f"\nHeld-out accuracy: {pipeline.score(X_test, y_test):.3f}")
