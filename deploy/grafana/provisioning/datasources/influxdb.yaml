# InfluxQL, which InfluxDB 1, 2 and 3 all answer.
apiVersion: 1
datasources:
  - name: InfluxDB
    type: influxdb
    access: proxy
    url: http://influxdb:8086
    isDefault: true
    jsonData: {dbName: gpus, httpMode: POST, httpHeaderName1: Authorization}
    secureJsonData: {httpHeaderValue1: "Token ${INFLUX_TOKEN}"}
