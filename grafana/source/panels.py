"""Panel builders, and the variables, links and annotations that all dashboards share."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders import statetimeline as timeline
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from grafana.source.queries import FIRING, SELECTED_LABELS
from llmguard.alerting.promql import Query, Series
from llmguard.settings import DriftSettings
from llmguard.telemetry.catalog import CALL_LABELS, CALLS

DATA_SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
UNITS = {"share": "percentunit", "seconds": "s", "usd": "currencyUSD", "steps": "short"}
# An alert about a whole workflow, or about the monitor, lacks some labels.
SELECTED_ALERTS = FIRING(*(f'{label}=~"${label}|"' for label in CALL_LABELS))

Thresholds = Mapping[float, str]  # The color from each value upward. Lower values are green.


def create_dashboard(uid: str, title: str, description: str, *, one_workflow: bool = False) -> dashboard.Dashboard:
    board = dashboard.Dashboard(f"llmguard / {title}").uid(f"llmguard-{uid}").description(description)
    board.tags(["llmguard"]).time("now-6h", "now").refresh("1m").tooltip(models.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    for index, label in enumerate(CALL_LABELS):
        variable = dashboard.QueryVariable(label).label(label.replace("_", " ").capitalize()).datasource(DATA_SOURCE)
        variable.query(f"label_values({Series(CALLS.name, *SELECTED_LABELS[:index])}, {label})")
        variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(models.VariableSort.ALPHABETICAL_ASC)
        # Grafana escapes a value for a regex only in a variable that may have several.
        variable.multi(True)
        if not (one_workflow and label == "workflow"):
            variable.include_all(True).all_value(".*").current(models.VariableOption(text="All", value="$__all"))
        board.with_variable(variable)
    ui = dashboard.TextBoxVariable("ui").label("llmguard UI").default_value(DriftSettings().ui_url)
    board.with_variable(ui.hide(models.VariableHide.HIDE_VARIABLE))
    dashboard_links = dashboard.DashboardLink("llmguard").type(models.DashboardLinkType.DASHBOARDS).tags(["llmguard"])
    board.link(dashboard_links.keep_time(True)).link(build_link("Calls", "${ui:raw}/calls"))
    board.link(build_link("Incidents", "${ui:raw}/alerts"))
    for severity, color in (("page", "red"), ("ticket", "orange")):
        annotation = dashboard.AnnotationQuery().name(f"{severity.capitalize()}s").datasource(DATA_SOURCE).enable(True)
        annotation.expr(str(SELECTED_ALERTS(severity=severity))).step("60s").icon_color(color)
        board.annotation(
            annotation.title_format("{{alertname}}").text_format("{{workflow}} {{prompt_template}} {{subject}}")
        )
    return board


def build_link(title: str, url: str) -> dashboard.DashboardLink:
    return dashboard.DashboardLink(title).type(models.DashboardLinkType.LINK).url(url)


def build_stat_panel(
    title: str, description: str, query: Query, unit: str, thresholds: Thresholds | None = None, width: int = 4
) -> stat.Panel:
    panel = _configure_panel(stat.Panel(), title, description, unit, width, 4).with_target(
        _build_target(query).instant()
    )
    panel.reduce_options(_build_last_value_reducer()).graph_mode(styles.BigValueGraphMode.NONE).thresholds(
        _build_thresholds(thresholds or {})
    )
    return panel.color_mode(styles.BigValueColorMode.BACKGROUND if thresholds else styles.BigValueColorMode.NONE)


def build_timeseries_panel(
    title: str, description: str, queries: Mapping[str, Query], unit: str, width: int = 8
) -> timeseries.Panel:
    """`queries` are by legend. A line called "baseline" is dashed."""
    panel = _configure_panel(timeseries.Panel(), title, description, unit, width, 7).min(0).line_width(2)
    for name, (legend, query) in zip("ABCD", queries.items(), strict=False):
        panel.with_target(_build_target(query, name).legend_format(legend).range())
    legend_options = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    panel.legend(legend_options.placement(styles.LegendPlacement.BOTTOM))
    panel.tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING))
    if "baseline" in queries:
        dashed = {
            "custom.lineStyle": {"fill": "dash", "dash": [8, 8]},
            "color": {"mode": "fixed", "fixedColor": "gray"},
        }
        panel.override_by_name("baseline", _build_properties(dashed))
    return panel


def build_bar_panel(
    title: str, description: str, legend: str, query: Query, unit: str, width: int = 8
) -> bargauge.Panel:
    panel = (
        _configure_panel(bargauge.Panel(), title, description, unit, width, 7)
        .min(0)
        .reduce_options(_build_last_value_reducer())
    )
    panel.with_target(_build_target(Query(f"sort_desc(topk(12, {query}))")).legend_format(legend).instant())
    panel.orientation(styles.VizOrientation.HORIZONTAL).display_mode(styles.BarGaugeDisplayMode.BASIC)
    return panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("blue"))


def build_heatmap_panel(title: str, description: str, buckets: Query, width: int = 8) -> heatmap.Panel:
    panel = _configure_panel(heatmap.Panel(), title, description, "short", width, 7).calculate(False).interval("5m")
    panel.with_target(_build_target(buckets).format(PromQueryFormat.HEATMAP).legend_format("{{le}}").range())
    return panel.color(heatmap.HeatmapColorOptions().scheme("Oranges").fill("dark-orange").exponent(0.5).steps(64))


def build_state_panel(title: str, description: str, legend: str, score: Query, width: int = 12) -> timeline.Panel:
    panel = _configure_panel(timeline.Panel(), title, description, "none", width, 7).merge_values(True)
    panel.with_target(_build_target(score).legend_format(legend).range()).show_value(styles.VisibilityMode.NEVER)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
    return panel.thresholds(_build_thresholds({0.5: "yellow", 1: "red"}))


def build_table_panel(
    title: str, description: str, columns: Mapping[str, tuple[Query, str]], width: int = 24
) -> table.Panel:
    """Build a table with a row per label set and a column per entry of `columns`. The column "" is hidden."""
    panel = _configure_panel(table.Panel(), title, description, "none", width, 7)
    names = {}
    for name, (heading, (query, unit)) in zip(ascii_uppercase, columns.items(), strict=False):
        panel.with_target(_build_target(query, name).format(PromQueryFormat.TABLE).instant())
        names[f"Value #{name}" if len(columns) > 1 else "Value"] = heading
        if heading:
            panel.override_by_name(heading, _build_properties({"unit": unit}))
    hidden = dict.fromkeys(["Time", *(name for name, heading in names.items() if not heading)], True)
    for step, options in (("merge", {}), ("organize", {"excludeByName": hidden, "renameByName": names})):
        panel.with_transformation(models.DataTransformerConfig(id_val=step, options=options))
    return panel


def add_column_colors(panel: table.Panel, column: str, thresholds: Thresholds) -> table.Panel:
    properties = {
        "custom.cellOptions": {"type": "color-background"},
        "thresholds": _build_thresholds(thresholds).build(),
    }
    return panel.override_by_name(
        column, _build_properties({**properties, "color": {"mode": "thresholds"}, "decimals": 2})
    )


def add_column_link(panel: table.Panel, column: str, title: str, url: str) -> table.Panel:
    return panel.override_by_name(column, _build_properties({"links": [{"title": title, "url": url}]}))


def add_panels(board: dashboard.Dashboard, panels: Sequence[Any], row: str | None = None) -> dashboard.Dashboard:
    if row:
        board.with_row(dashboard.Row(row))
    for panel in panels:
        board.with_panel(panel)
    return board


def _configure_panel(panel: Any, title: str, description: str, unit: str, width: int, height: int) -> Any:
    return panel.title(title).description(description).datasource(DATA_SOURCE).unit(unit).span(width).height(height)


def _build_target(query: Query, name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(str(query)).ref_id(name).datasource(DATA_SOURCE)


def _build_last_value_reducer() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"]).values(False)


def _build_thresholds(thresholds: Thresholds) -> dashboard.ThresholdsConfig:
    colors = [models.Threshold(value=value, color=color) for value, color in {None: "green", **thresholds}.items()]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(colors)


def _build_properties(values: Mapping[str, Any]) -> list[models.DynamicConfigValue]:
    return [models.DynamicConfigValue(id_val=name, value=value) for name, value in values.items()]
